--#include ready

-- A group's message waits this long, since more of its jobs may be on their way.
local GROUP_QUIET_MS = 3000

-- Puts the job's message in the outbox. See store/outbox.py.
local function notify(job)
  local subject = job.notify .. ' ' .. (job.group and group_of(job) or job.id)
  redis.call('ZADD', keys.OUTBOX, uptime() + (job.group and GROUP_QUIET_MS or 0), subject)
  redis.call('DEL', keys.DELIVERY .. subject)
end

-- Puts a job in a final state, passes on its slot, and tells the gates, the pool and the people that wait for its end.
local function end_job(job, state, reason, exit_code, finished_at)
  set_state(job, state, {
    reason = reason or false, exit_code = exit_code or false, finished_at = finished_at or now,
    held = false, unmet = false, begin_at = false, gate = false, damage = false, restored = false, was_held = false,
  })
  redis.call('ZADD', keys.ENDED, uptime(), job.id)
  redis.call('HINCRBY', keys.TALLIES, 'ended:' .. state, 1)
  pass_on_slot(job)
  tell_watchers(job)
  if job.notify then notify(job) end
  if job.pool then soon('warm_end', job.id .. ' ' .. job.pool) end
end
