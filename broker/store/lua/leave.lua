-- Records that a host's agent is stopping. The host gets no more work until it registers again.
-- An away host keeps its jobs. Any other host with jobs goes offline after the usual timeout.
-- ARGV: host, identity, 1 if away.
--#include hosts
local host, identity = ARGV[1], ARGV[2]

if not is_registered(host, identity) then return end
local away = ARGV[3] == '1' or redis.call('HEXISTS', keys.HOST .. host, 'away') == 1

write_hash(keys.HOST .. host, {left = 1, away = away and 1})
withdraw_unclaimed(host)
if away or redis.call('EXISTS', keys.MEMBERS .. host) == 0 then
  redis.call('ZREM', keys.HEARTBEATS, host)
  set_status(host, 'offline', away and 'stopped by vramq down' or 'its worker was stopped')
elseif redis.call('ZSCORE', keys.HEARTBEATS, host) then
  set_status(host, 'degraded', 'its worker was stopped')
end
