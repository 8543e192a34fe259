-- Load for wrk. Arguments: a file with the body, how many keys to cycle through (0 for a new key each time), a seed.

local before, after, keys, sent

function init(args)
  local file = assert(io.open(args[1], "rb"))
  local body = file:read("*a")
  file:close()
  keys, sent = tonumber(args[2]), 0
  math.randomseed(tonumber(args[3]))
  local headers = { ["Content-Type"] = "application/json", ["Idempotency-Key"] = "\1" }
  before, after = wrk.format("POST", nil, headers, body):match("^(.-)\1(.*)$")
end

local random, format = math.random, string.format

function request()
  sent = sent + 1
  if keys > 0 then
    return before .. format("%08x-0000-4000-8000-000000000000", sent % keys) .. after
  end
  local key = format("%08x-%04x-4000-8000-%04x%08x", random(0x7fffffff), random(0xffff), random(0xffff), sent)
  return before .. key .. after
end

function done(summary, latency)
  local errors = summary.errors
  print(format(
    '{"requests":%d,"micros":%d,"errors":%d,"p50":%d,"p99":%d}',
    summary.requests,
    summary.duration,
    errors.connect + errors.read + errors.write + errors.status + errors.timeout,
    latency:percentile(50),
    latency:percentile(99)
  ))
end
