-- Takes or renews the lease, and hands the leader a batch of what has changed.
-- ARGV: leader id, the number of this look, 1 to start afresh, the leader's settings, the default of keep_ms, and
-- how far its time zone is ahead of UTC.
-- Returns nil to a spare scheduler. The leader gets afresh, more, cluster, hosts, ready sets, kinds, the time of the
-- next timer, and the ms to the next delay.
--#include ready_sets

local leader, look = ARGV[1], ARGV[1] .. ' ' .. ARGV[2]
local BATCH = 100

-- A lease that has more than its length left was taken before the clock was set back, and is void.
local left_ms = redis.call('PTTL', keys.LEASE)
local holder = left_ms <= constants.LEASE_MS and redis.call('GET', keys.LEASE)
local policy = cjson.decode(ARGV[4])
if holder and holder ~= leader then
  -- Only the leader's settings apply, so a spare with other settings is reported.
  local meta, differing = read_hash(keys.META), {}
  for name, value in pairs(policy) do
    if name ~= 'version' and tostring(value) ~= (meta[name] or '') then differing[#differing + 1] = name end
  end
  if #differing > 0 then
    redis.call('SET', keys.SETTINGS_MISMATCH, table.concat(differing, ' '), 'PX', constants.LEASE_MS)
  end
  return false
end

local is_new = not holder or ARGV[3] == '1'
-- Renewing on every pass would cost a synced write each time.
if is_new or left_ms < 0.85 * constants.LEASE_MS then
  redis.call('SET', keys.LEASE, leader, 'PX', constants.LEASE_MS)
  write_hash(keys.META, {uptime_ms = uptime(), uptime_at = now})
end
if is_new then
  policy.leading_since = now
  write_hash(keys.META, policy)
  -- A scheduler that was given no keep_for must not shorten the one that the queue has.
  redis.call('HSETNX', keys.META, 'keep_ms', ARGV[5])
  redis.call('HSETNX', keys.META, 'day_offset_ms', ARGV[6])
  for _, host in ipairs(redis.call('ZRANGEBYSCORE', keys.HEARTBEATS, now + 1, '+inf')) do
    redis.call('ZADD', keys.HEARTBEATS, now, host)
  end
end

-- Changes are handed out only once. If the reply that held some was lost, everything is handed out again.
local afresh = is_new or redis.call('HGET', keys.META, 'last_look') == look
if afresh then
  redis.call('DEL', keys.SUMMARY)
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
  sets[i] = describe_set(set, constants.HEADS)
end
for i, kind in ipairs(redis.call('SPOP', keys.CHANGED_KINDS, BATCH)) do
  local usual = redis.call('HMGET', keys.RUN_TIME .. kind, 'mean_ms', 'busy_percent')
  kinds[i] = {kind, usual, learned_mb(kind), learned_mb(kind, true)}
end
if afresh or #hosts + #sets + #kinds > 0 then redis.call('HSET', keys.META, 'last_look', look) end

local more = redis.call('EXISTS', keys.CHANGED_HOSTS, keys.CHANGED_SETS, keys.CHANGED_KINDS)
local timer_at = redis.call('ZRANGE', keys.TIMERS, 0, 0, 'WITHSCORES')[2]
local delay_at = redis.call('ZRANGE', keys.DELAYS, 0, 0, 'WITHSCORES')[2]
return {afresh, more, describe_cluster(), hosts, sets, kinds, timer_at or false, delay_at and delay_at - uptime() or false}
