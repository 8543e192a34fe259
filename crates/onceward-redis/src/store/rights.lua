#!lua flags=no-writes
-- Names the commands that the store needs and this user may not run.
-- ARGV[1] is the key of a record, ARGV[2] is 1 in a cluster, and ARGV[3] is 1 where replicas are waited for.

---@type string[][]
local needed = {
  { 'set', ARGV[1], '', 'NX', 'GET' }, { 'mget', ARGV[1] }, { 'getrange', ARGV[1], '0', '0' },
  { 'strlen', ARGV[1] }, { 'pexpiretime', ARGV[1] }, { 'del', ARGV[1] },
  { 'evalsha', '', '0' }, { 'scan', '0' }, { 'time' },
}
if ARGV[2] == '1' then
  table.insert(needed, { 'asking' })
end
if ARGV[3] == '1' then
  table.insert(needed, { 'wait', '0', '0' })
  table.insert(needed, { 'pexpireat', ARGV[1], '0' })
end

local denied = {}
for _, command in ipairs(needed) do
  -- Some hosted servers can't be asked.
  if rawget(redis, 'acl_check_cmd') and not redis.acl_check_cmd(unpack(command)) then
    table.insert(denied, '+' .. command[1])
  end
end
return denied
