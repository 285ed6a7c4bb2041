-- Any status → registered. The identity tells a restart from another host of the same name.
-- ARGV: host, identity, inventory, capacity.
-- Returns nil; {'name'} if the name is in use; or {'card', index, host} if a card is.
--#include hosts
local host, identity, inventory = ARGV[1], ARGV[2], cjson.decode(ARGV[3])

local function is_live(name)
  local last = redis.call('ZSCORE', keys.HEARTBEATS, name)
  local limit = tonumber(redis.call('HGET', keys.META, 'degraded_after_ms') or 6000)
  return last and now - last < limit and redis.call('HEXISTS', keys.HOST .. name, 'left') == 0
end

local before = read_hash(keys.HOST .. host)
if before.identity and before.identity ~= identity then
  -- Another machine cannot tell whether the jobs still run, until they have been given up.
  local given_up = before.status == 'offline' and not before.away
  local elsewhere = cjson.decode(before.inventory).boot_id ~= inventory.boot_id
  local has_jobs = redis.call('EXISTS', keys.MEMBERS .. host) == 1
  if is_live(host) or elsewhere and has_jobs and not given_up then return {'name'} end
end
for _, card in ipairs(inventory.cards) do
  local other = redis.call('HGET', keys.CARDS, card.uuid)
  if other and other ~= host and is_live(other)
      and redis.call('HEXISTS', keys.CAPACITY .. other, card.uuid) == 1 then
    return {'card', card.index, other}
  end
end

redis.call('SADD', keys.HOSTS, host)
redis.call('ZADD', keys.HEARTBEATS, now, host)
write_hash(keys.HOST .. host, {
  identity = identity, inventory = ARGV[3], registered_at = now,
  reading = false, processes = false, away = false, left = false,
})
redis.call('DEL', keys.CAPACITY .. host)
write_hash(keys.CAPACITY .. host, cjson.decode(ARGV[4]))
for _, card in ipairs(inventory.cards) do
  redis.call('HSET', keys.CARDS, card.uuid, host)
end
withdraw_unclaimed(host)
set_status(host, 'registered')
