-- Ends an owner's reservation.
-- ARGV: host, the reservation's id.
--#include basics
local host, id = ARGV[1], tonumber(ARGV[2])

local kept = {}
for _, other in ipairs(cjson.decode(redis.call('HGET', keys.HOST .. host, 'reserved') or '[]')) do
  if other.id ~= id then kept[#kept + 1] = other end
end
write_hash(keys.HOST .. host, {reserved = #kept > 0 and cjson.encode(kept)})
redis.call('SADD', keys.CHANGED_HOSTS, host)
wake_scheduler()
