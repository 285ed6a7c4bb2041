-- Returns each host's inventory and status, in order of name.
local names, rows = redis.call('SMEMBERS', keys.HOSTS), {}
table.sort(names)
for i, name in ipairs(names) do
  rows[i] = redis.call('HMGET', keys.HOST .. name, 'inventory', 'status')
end
return rows
