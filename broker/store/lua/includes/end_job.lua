--#include ready

-- Puts a job in a final state, passes on its slot, and tells the gates and the pool that wait for its end.
local function end_job(job, state, reason, exit_code, finished_at)
  set_state(job, state, {
    reason = reason or false, exit_code = exit_code or false, finished_at = finished_at or now,
    held = false, begin_at = false, gate = false, fault = false,
  })
  redis.call('HINCRBY', keys.TALLIES, 'ended:' .. state, 1)
  pass_on_slot(job)
  tell_watchers(job)
  -- 'resident' is the stored name of the timer for a warm process's end.
  if job.pool then soon('resident', job.id .. ' ' .. job.pool) end
end
