-- Keeps cards of a host for an owner over a period, and drops the host's reservations that have ended.
-- ARGV: host, an OwnerReservation without its id.
-- Returns the reservation's id, which a repeat returns again, and whether it is this one and not one in its way.
--#include basics
local host, wanted = ARGV[1], cjson.decode(ARGV[2])

local function overlaps(other)
  if other.begin_at >= wanted.until_at or wanted.begin_at >= other.until_at then return false end
  for _, theirs in ipairs(other.cards) do
    for _, ours in ipairs(wanted.cards) do
      if theirs == ours then return true end
    end
  end
  return false
end

local kept = {}
for _, other in ipairs(cjson.decode(redis.call('HGET', keys.HOST .. host, 'reserved') or '[]')) do
  if other.until_at > now then
    if overlaps(other) then
      local is_repeat = other.owner == wanted.owner and other.begin_at == wanted.begin_at
        and other.until_at == wanted.until_at and table.concat(other.cards) == table.concat(wanted.cards)
      return {other.id, is_repeat and 1 or 0}
    end
    kept[#kept + 1] = other
  end
end
wanted.id = redis.call('HINCRBY', keys.META, 'last_reservation', 1)
kept[#kept + 1] = wanted
redis.call('HSET', keys.HOST .. host, 'reserved', cjson.encode(kept))
redis.call('SADD', keys.CHANGED_HOSTS, host)
wake_scheduler()
return {wanted.id, 1}
