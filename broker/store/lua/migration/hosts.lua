-- Marks as away the hosts that were not offline. They fall silent until they are upgraded, and their jobs go on.
--#include hosts

if redis.call('HGET', keys.META, 'migration') ~= 'jobs' then return end
send_all_away('waits for its upgrade')
