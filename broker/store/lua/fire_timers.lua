-- Makes a batch of the jobs whose --begin has come ready.
-- ARGV: leader token.
--#include ready

if not leads(ARGV[1]) then return end
for _, timer in ipairs(redis.call('ZRANGEBYSCORE', keys.TIMERS, '-inf', now, 'LIMIT', 0, 250)) do
  redis.call('ZREM', keys.TIMERS, timer)
  enqueue(load_job(string.match(timer, '^begin:(%d+)$')))
end
