-- Stores a heartbeat. Unless the host has left, it becomes active, or degraded if the reading names a problem. A host
-- that returns gets its abandoned members back. A card with a new fault is taken out.
-- ARGV: host, identity, reading, 1 if the planner should see it, the findings that have changed,
-- all observations, pids, its models ('' if unchanged).
-- Returns the seconds between heartbeats ('' before any scheduler has led), or nil if the host is not registered.
--#include hosts
--#include outcomes
--#include neighbours
local host, identity, reading, replan, findings, observations, processes, models = unpack(ARGV)

local function take_idleness(job, attempt, member, idle)
  member.idle = idle
  local all_are_overdue = true
  for _, each in ipairs(attempt.members) do
    all_are_overdue = all_are_overdue and (each.idle == 'overdue' or each.phase == 'ended')
  end
  for _, each in ipairs(attempt.members) do
    amend_assignment(each, 'is_idle', all_are_overdue or nil)
  end
  announce(job)
  wake_scheduler()
end

if not is_registered(host, identity) then return false end
local status, left, seen = unpack(redis.call('HMGET', keys.HOST .. host, 'status', 'left', 'observations'))
-- A host has told a restored store of all its members before its first heartbeat.
redis.call('SREM', keys.AWAITED, host)

seen = cjson.decode(seen or '{}')
for token, observed in pairs(cjson.decode(observations)) do
  if observed.charted_mb and observed.charted_mb ~= (seen[token] or {}).charted_mb then
    with_member(host, token, function(job, attempt, member)
      note_vram(member, observed.charted_mb)
      save_attempt(job, attempt)
      -- Only rank 0 has a VRAM history.
      if member.rank == 0 then
        redis.call('APPEND', keys.HISTORY .. job.id, string.format('%d %d\n', now, observed.charted_mb))
      end
    end)
  end
end

write_hash(keys.HOST .. host, {
  reading = reading, observations = observations, processes = processes, last_heartbeat = now,
})
reading = cjson.decode(reading)
for uuid, card in pairs(reading.cards) do
  if card.fault then set_card_note(host, 'driver_faults', uuid, card.fault) end
end
if models ~= '' then
  redis.call('HSET', keys.HOST .. host, 'models', models)
  redis.call('SADD', keys.CHANGED_HOSTS, host)
end
if not left then
  redis.call('ZADD', keys.HEARTBEATS, now, host)
  if status ~= 'active' then
    each_member(host, function(job, attempt, member)
      if member.is_cut_off then
        member.is_cut_off = nil
        save_attempt(job, attempt)
        announce(job)
      end
      if member.abandoned then adopt(job, attempt, member) end
    end)
  end
  local problem = reading.problem
  if problem then
    set_status(host, 'degraded', problem)
    withdraw_unclaimed(host)
  elseif status ~= 'active' or replan == '1' then
    set_status(host, 'active')
  end
end
for token, found in pairs(cjson.decode(findings)) do
  with_member(host, token, function(job, attempt, member)
    if (found.peak_vram_mb or 0) > (member.peak_vram_mb or 0) then
      member.peak_vram_mb = found.peak_vram_mb
    end
    if found.over ~= member.over or found.stalled ~= member.stalled then announce(job) end
    member.over, member.stalled, member.crowded = found.over, found.stalled, found.crowded
    member.measured_after_exit, member.peak_is_partial = found.measured_after_exit, found.peak_is_partial
    if found.idle ~= member.idle then take_idleness(job, attempt, member, found.idle) end
    take_busy(job, member, found)
    if found.slowed_s > (member.slowed_s or 0) then take_slowdown(job, attempt, found.slowed_s) end
    if found.stop then ask_to_stop(job, member, found.stop) end
    save_attempt(job, attempt)
  end)
end
return redis.call('HGET', keys.META, 'heartbeat_s') or ''
