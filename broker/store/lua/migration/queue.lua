-- Converts to format 2 what belongs to the queue as a whole. Its uptime begins at 0.
-- ARGV: the last time of day at which the queue is known to have run, and how far this host's zone is ahead of UTC.
--#include basics

local last_ran = tonumber(ARGV[1])
-- A migration that was suspended must not change a store that another has finished.
if redis.call('HGET', keys.META, 'migration') ~= 'keys' then return end

redis.call('HSETNX', keys.META, 'day_offset_ms', ARGV[2])
local timers = redis.call('ZRANGE', keys.TIMERS, 0, -1, 'WITHSCORES')
for i = 1, #timers, 2 do
  local action, subject = string.match(timers[i], '^([^:]*):?(.*)$')
  if action ~= 'begin' and action ~= 'deadline' then
    redis.call('ZREM', keys.TIMERS, timers[i])
    delay(action == 'resident' and 'warm_end' or action, subject, math.max(0, timers[i + 1] - last_ran))
  end
end
for _, subject in ipairs(redis.call('ZRANGE', keys.OUTBOX, 0, -1)) do
  redis.call('ZADD', keys.OUTBOX, 0, subject)
end
redis.call('SUNIONSTORE', keys.ADMITTING, keys.ADMITTING, keys.PREFIX .. 'admitting')
redis.call('DEL', keys.PREFIX .. 'admitting', keys.PREFIX .. 'dissent', keys.PREFIX .. 'faults')
