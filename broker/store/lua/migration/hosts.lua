-- Marks as away the hosts that were not offline. They fall silent until they are upgraded, and their jobs go on.
--#include hosts

if redis.call('HGET', keys.META, 'migration') ~= 'jobs' then return end
for _, host in ipairs(redis.call('ZRANGE', keys.HEARTBEATS, 0, -1)) do
  write_hash(keys.HOST .. host, {left = 1, away = 1})
  withdraw_unclaimed(host)
  redis.call('ZREM', keys.HEARTBEATS, host)
  set_status(host, 'offline', 'waits for its upgrade')
end
