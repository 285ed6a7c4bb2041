-- Removes a host that has no members, and gives its fields to the name under which it is about to register.
-- ARGV: the old name, the new name, the fields.
--#include hosts
local old, new = ARGV[1], ARGV[2]

if is_live(old) or redis.call('EXISTS', keys.MEMBERS .. old) == 1 then return end
write_hash(keys.HOST .. new, cjson.decode(ARGV[3]))
redis.call('SUNIONSTORE', keys.REMOVED .. new, keys.REMOVED .. new, keys.REMOVED .. old)
-- The records of its jobs keep the old name, and their files are found through this.
for earlier, later in pairs(read_hash(keys.RENAMED)) do
  if later == old then redis.call('HSET', keys.RENAMED, earlier, new) end
end
redis.call('HSET', keys.RENAMED, old, new)
redis.call('ZREM', keys.HEARTBEATS, old)
forget(old)
