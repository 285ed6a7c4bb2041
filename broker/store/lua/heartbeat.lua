-- Any status → active, or degraded if the reading names a problem; unless the host has left.
-- A host that is back gets its jobs back.
-- ARGV: host, identity, reading, 1 if the planner should see it, new VRAM peaks by token, pids.
-- Returns the seconds between heartbeats ('' before any scheduler has led), or nil if unseated.
--#include hosts
--#include endings
local host, identity, reading, replan, peaks, processes = unpack(ARGV)

if not seated(host, identity) then return false end
local status, left = unpack(redis.call('HMGET', keys.HOST .. host, 'status', 'left'))

write_hash(keys.HOST .. host, {reading = reading, processes = processes, last_heartbeat = now})
if not left then
  redis.call('ZADD', keys.HEARTBEATS, now, host)
  if status ~= 'active' then
    each_member(host, function(job, attempt, member)
      if member.abandoned then adopt(job, attempt, member) end
    end)
  end
  local problem = cjson.decode(reading).problem
  if problem then
    set_status(host, 'degraded', problem)
    withdraw_unclaimed(host)
  elseif status ~= 'active' or replan == '1' then
    set_status(host, 'active')
  end
end
for token, peak in pairs(cjson.decode(peaks)) do
  local job, attempt, member = load_member(host, token)
  if job and peak > (member.peak_vram_mb or 0) then
    member.peak_vram_mb = peak
    save_attempt(job, attempt)
  end
end
return redis.call('HGET', keys.META, 'heartbeat_s') or ''
