-- Marks silent hosts as degraded, and later as offline. The jobs of an offline host follow --on-lost.
-- ARGV: leader id. Returns the hosts that changed, each with its new status.
--#include hosts
--#include outcomes
local MOST_CHANGES = 16

if not leads(ARGV[1]) then return {} end
local policy = read_hash(keys.META)
local silent = redis.call(
  'ZRANGEBYSCORE', keys.HEARTBEATS, '-inf', now - policy.degraded_after_ms, 'WITHSCORES')

local changed = {}
for i = 1, #silent, 2 do
  local host = silent[i]
  -- Silence from before this leader does not count, since Redis itself may have been down.
  local silence = now - math.max(tonumber(silent[i + 1]), tonumber(policy.leading_since))
  if silence > tonumber(policy.offline_after_ms) then
    set_status(host, 'offline', 'no heartbeat')
    redis.call('ZREM', keys.HEARTBEATS, host)
    withdraw_unclaimed(host)
    each_member(host, function(job, attempt, member)
      if not waits_for_its_host(job) then return abandon(job, attempt, member) end
      member.is_cut_off = true
      save_attempt(job, attempt)
      announce(job)
    end)
    changed[#changed + 1] = {host, 'offline'}
  elseif redis.call('HGET', keys.HOST .. host, 'status') ~= 'degraded' then
    set_status(host, 'degraded', 'no heartbeat')
    withdraw_unclaimed(host)
    changed[#changed + 1] = {host, 'degraded'}
  end
  if #changed == MOST_CHANGES then break end
end
return changed
