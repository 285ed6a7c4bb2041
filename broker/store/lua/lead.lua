-- Takes or renews the lease, and hands the leader a batch of what has changed.
-- ARGV: leader token, lease in ms, 1 to start afresh, the leader's settings, heads per ready set.
-- Returns nil to a spare scheduler. The leader gets afresh, more, cluster, hosts, ready sets, kinds, and ms to
-- the next timer.
--#include ready_sets
local token, lease_ms, heads = ARGV[1], tonumber(ARGV[2]), tonumber(ARGV[5])
local BATCH = 100

local holder = redis.call('GET', keys.LEASE)
local policy = cjson.decode(ARGV[4])
if holder and holder ~= token then
  -- Only the leader's settings apply, so a spare with other settings is reported.
  local meta, differing = read_hash(keys.META), {}
  for name, value in pairs(policy) do
    if name ~= 'version' and tostring(value) ~= (meta[name] or '') then differing[#differing + 1] = name end
  end
  if #differing > 0 then redis.call('SET', keys.SETTINGS_MISMATCH, table.concat(differing, ' '), 'PX', lease_ms) end
  return false
end
local afresh = not holder or ARGV[3] == '1'

-- Renewing on every pass would cost a synced write each time.
if afresh or redis.call('PTTL', keys.LEASE) < 0.85 * lease_ms then
  redis.call('SET', keys.LEASE, token, 'PX', lease_ms)
end
if afresh then
  policy.leading_since = now
  write_hash(keys.META, policy)
  redis.call('SUNIONSTORE', keys.CHANGED_HOSTS, keys.HOSTS)
  redis.call('SUNIONSTORE', keys.CHANGED_SETS, keys.READY_SETS)
end

local hosts, sets, kinds = {}, {}, {}
for i, name in ipairs(redis.call('SPOP', keys.CHANGED_HOSTS, BATCH)) do
  hosts[i] = {
    name, redis.call('HGETALL', keys.HOST .. name), redis.call('HGETALL', keys.BOOKED .. name),
    redis.call('HGETALL', keys.MEMBERS .. name),
  }
end
for i, set in ipairs(redis.call('SPOP', keys.CHANGED_SETS, BATCH)) do
  sets[i] = describe_set(set, heads)
end
for i, kind in ipairs(redis.call('SPOP', keys.CHANGED_KINDS, BATCH)) do
  kinds[i] = {kind, redis.call('HGET', keys.RUN_TIME .. kind, 'mean_ms'), learned_mb(kind), learned_mb(kind, true)}
end

local more = redis.call('EXISTS', keys.CHANGED_HOSTS, keys.CHANGED_SETS, keys.CHANGED_KINDS)
local due = redis.call('ZRANGE', keys.TIMERS, 0, 0, 'WITHSCORES')[2]
return {afresh, more, describe_cluster(), hosts, sets, kinds, due and due - now or false}
