-- Replaces the list of the accounts in the group for which cards are reserved.
-- ARGV: host, the reservation's id, the names.
--#include basics
local host = ARGV[1]

local reserved = cjson.decode(redis.call('HGET', keys.HOST .. host, 'reserved') or '[]')
for _, kept in ipairs(reserved) do
  if kept.id == tonumber(ARGV[2]) then
    kept.members = cjson.decode(ARGV[3])
    redis.call('HSET', keys.HOST .. host, 'reserved', cjson.encode(reserved))
    redis.call('SADD', keys.CHANGED_HOSTS, host)
    wake_scheduler()
  end
end
