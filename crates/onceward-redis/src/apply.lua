#!lua flags=allow-oom
-- Applies one operation to each key. format.rs describes the values, and commands.rs the arguments and the replies.
-- It may write on a full server because it only replaces records: new ones are made by a plain SET.

local call, sub, byte = redis.call, string.sub, string.byte
local UPDATE, RELEASE, TAKE_OVER, CLAIM, READ, LIST = byte('UXTCRL', 1, 6)
local RUNNING, DATED = 0, 2
local FRONT, DATE = 30, 8
local REFUSED, APPLIED, ABSENT, UNREADABLE = 0, 1, 2, 3

local touch = ARGV[2] == '1'
local time = call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)
local date = struct.pack('>i8', now)

---@class Stored
---@field owner string
---@field done boolean
---@field lease_until integer
---@field keep integer
---@field result_size integer
---@field head_end integer
---@field unreadable boolean?

-- Has the version that format.rs gives such a record, so that an operator can replace it.
local unreadable = { owner = string.rep('\0', 16), done = true, lease_until = 0, unreadable = true }

--- Reads all but the head and the result, which may be large.
---@param key string
---@return Stored?
local function inspect(key)
  local front = redis.pcall('GETRANGE', key, 0, FRONT - 1)
  if type(front) ~= 'string' or #front < FRONT then
    return call('PEXPIRETIME', key) ~= -2 and unreadable or nil
  end
  local format, state, owner, keep, result_size = struct.unpack('>BBc16i8I4', front)
  local done, head_end = state ~= RUNNING, call('STRLEN', key) - (state == DATED and DATE or 0)
  if format ~= 1 or state > DATED or done ~= (result_size > 0) or head_end < FRONT + result_size then
    return unreadable
  end
  local lease_until
  if state == DATED then
    lease_until = struct.unpack('>i8', call('GETRANGE', key, -DATE, -1))
  else
    lease_until = call('PEXPIRETIME', key) - keep
  end
  if keep < 1 or lease_until < 0 or lease_until + keep > 2 ^ 53 then
    return unreadable
  end
  return {
    owner = owner, done = done, lease_until = lease_until, keep = keep,
    result_size = result_size, head_end = head_end,
  }
end

---@param key string
---@param stored Stored?
---@param whole boolean Whether to give all of the result, or its first byte.
---@return integer|table
local function show(key, stored, whole)
  if not stored then return ABSENT end
  if stored.unreadable then return UNREADABLE end
  local result = stored.done and call('GETRANGE', key, FRONT, FRONT + (whole and stored.result_size - 1 or 0))
  local head = call('GETRANGE', key, FRONT + stored.result_size, stored.head_end - 1)
  if touch then
    -- It changes nothing, but goes to the replicas, behind the write that made the record.
    local expiry = call('PEXPIRETIME', key)
    if expiry > 0 then call('PEXPIREAT', key, expiry) end
  end
  return { stored.owner, head, result, stored.lease_until, stored.keep, now }
end

---@param key string
---@param body string The front and the result.
---@param head string
---@param ttl string
---@return integer
local function put(key, body, head, ttl)
  call('SET', key, #body > FRONT and body .. head .. date or body .. head, 'PX', ttl)
  return APPLIED
end

local ops, replies, at = ARGV[1], {}, 3
-- One call for the whole batch. It gives false for a key of another type.
local values = string.find(ops, '[UX]') and call('MGET', unpack(KEYS))

for i = 1, #KEYS do
  local key, op, reply = KEYS[i], byte(ops, i), REFUSED
  if op == UPDATE then
    local value = values[i]
    if value and #value >= FRONT and sub(value, 1, 18) == ARGV[at] then
      local head = ARGV[at + 2]
      reply = put(key, ARGV[at + 1], #head > #value - FRONT and head or sub(value, FRONT + 1), ARGV[at + 3])
    end
    at = at + 4
  elseif op == RELEASE then
    local value = values[i]
    if value and #value >= FRONT and sub(value, 1, 18) == ARGV[at] then
      call('DEL', key)
      reply = APPLIED
    end
    at = at + 1
  else
    local stored = inspect(key)
    if op == TAKE_OVER then
      if stored and struct.pack('>c16i8B', stored.owner, stored.lease_until, stored.done and 1 or 0) == ARGV[at] then
        reply = put(key, ARGV[at + 1], ARGV[at + 2], ARGV[at + 3])
      end
      at = at + 4
    elseif op == CLAIM then
      reply = stored and show(key, stored, true) or put(key, ARGV[at], ARGV[at + 1], ARGV[at + 2])
      at = at + 3
    elseif op == READ or op == LIST or stored and not stored.done and stored.lease_until <= now then
      reply = show(key, stored, op == READ)
    else
      reply = ABSENT
    end
  end
  replies[i] = reply
end
return replies
