-- Marks the hosts as away, since they cannot reach the queue until they join it again.
-- ARGV: the reason, and 1 after a restore.
--#include hosts

send_all_away(ARGV[1])
if ARGV[2] == '0' then return end
for _, host in ipairs(redis.call('SMEMBERS', keys.HOSTS)) do
  -- Without an identity, a worker that still runs registers again, and a new host may take the name.
  redis.call('HDEL', keys.HOST .. host, 'identity')
  redis.call('SADD', keys.AWAITED, host)
end
