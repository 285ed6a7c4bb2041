-- ARGV: any fields of the policy.
-- Returns each host's inventory and status, in order of name, and then the values of those fields.
local names, rows = redis.call('SMEMBERS', keys.HOSTS), {}
table.sort(names)
for i, name in ipairs(names) do
  rows[i] = redis.call('HMGET', keys.HOST .. name, 'inventory', 'status')
end
return {rows, #ARGV > 0 and redis.call('HMGET', keys.META, unpack(ARGV))}
