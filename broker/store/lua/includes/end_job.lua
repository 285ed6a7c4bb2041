--#include ready

-- A group's message waits this long, since more of its jobs may be on their way.
local GROUP_QUIET_MS = 3000

-- Puts the job's message in the outbox. See store/outbox.py.
local function notify(job)
  local subject = job.notify .. ' ' .. (job.group and group_of(job) or job.id)
  redis.call('ZADD', keys.OUTBOX, job.group and now + GROUP_QUIET_MS or now, subject)
  redis.call('DEL', keys.DELIVERY .. subject)
end

-- Puts a job in a final state, passes on its slot, and tells the gates, the pool and the people that wait for its end.
local function end_job(job, state, reason, exit_code, finished_at)
  set_state(job, state, {
    reason = reason or false, exit_code = exit_code or false, finished_at = finished_at or now,
    held = false, unmet = false, begin_at = false, gate = false, fault = false,
  })
  redis.call('HINCRBY', keys.TALLIES, 'ended:' .. state, 1)
  pass_on_slot(job)
  tell_watchers(job)
  if job.notify then notify(job) end
  -- 'resident' is the stored name of the timer for a warm process's end.
  if job.pool then soon('resident', job.id .. ' ' .. job.pool) end
end
