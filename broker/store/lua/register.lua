-- Registers a host: any status → registered. The identity tells a restart from another host of the same name.
-- ARGV: host, identity, inventory, capacity.
-- Returns nil; {'name'} if the name is in use; or {'card', index, host} if a card is.
--#include hosts
local host, identity, inventory = ARGV[1], ARGV[2], cjson.decode(ARGV[3])

-- Only a host itself can tell whether its jobs still run, so its bookings count until they have gone on without it.
local function may_be_using(name, what)
  if is_live(name) then return true end
  if redis.call('HEXISTS', keys.BOOKED .. name, what) == 0 then return false end
  local is_awaited = false
  each_member(name, function(_, _, member)
    is_awaited = is_awaited or not member.abandoned and amounts(member)[what] ~= nil
  end)
  return is_awaited
end

local before = redis.call('HGET', keys.HOST .. host, 'identity')
if before and before ~= identity and may_be_using(host, 'jobs') then return {'name'} end
for _, card in ipairs(inventory.cards) do
  local other = redis.call('HGET', keys.CARDS, card.uuid)
  if other and other ~= host and may_be_using(other, card.uuid)
      and redis.call('HEXISTS', keys.CAPACITY .. other, card.uuid) == 1 then
    return {'card', card.index, other}
  end
end

-- A reboot resets every card.
local has_rebooted = redis.call('HGET', keys.HOST .. host, 'boot_id') ~= inventory.boot_id
if has_rebooted then redis.call('HDEL', keys.HOST .. host, 'driver_faults') end

redis.call('SADD', keys.HOSTS, host)
redis.call('HDEL', keys.RENAMED, host)
redis.call('ZADD', keys.HEARTBEATS, now, host)
write_hash(keys.HOST .. host, {
  identity = identity, inventory = ARGV[3], boot_id = inventory.boot_id, registered_at = now,
  reading = false, observations = false, processes = false, away = false, left = false,
})
redis.call('DEL', keys.CAPACITY .. host)
write_hash(keys.CAPACITY .. host, cjson.decode(ARGV[4]))
for _, card in ipairs(inventory.cards) do
  redis.call('HSET', keys.CARDS, card.uuid, host)
end
withdraw_unclaimed(host)
set_status(host, 'registered')
