--#include ready

-- Puts a job in a final state, and lets go on whatever was waiting for its end.
local function end_job(job, state, reason, exit_code, finished_at)
  set_state(job, state, {
    reason = reason or false, exit_code = exit_code or false, finished_at = finished_at or now,
    held = false, begin_at = false, gate = false, fault = false,
  })
  redis.call('HINCRBY', keys.TALLIES, 'ended:' .. state, 1)
  pass_on_slot(job)
  tell_watchers(job)
  if job.pool then soon('resident', job.id .. ' ' .. job.pool) end
end
