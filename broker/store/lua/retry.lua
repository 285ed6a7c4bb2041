-- Retries jobs: a final state → queued, with the same id and fresh retry budgets. A passed deadline is dropped.
-- ARGV: a list of [id, number, new gate or false, new request or false], a change as in changes.lua. The number counts
-- the job's reopenings, so that a repeated call does nothing. It is false for a job that the caller saw live.
-- Returns, per job, the state that refused, or nil.
--#include ready
--#include changes
local change = cjson.decode(ARGV[2])

return change_each(ARGV[1], function(job, target)
  local number = target[2]
  if number and number <= tonumber(job.reopened or 0) then return end
  if not number or not FINAL[job.state] then return job.state end
  if job.once then return job.pool and 'warm' or 'interactive' end
  apply_change(job, change, target[4])
  requeue(job, {
    reopened = number, reopened_after = job.attempt, gate = target[3],
    finished_at = false, exit_code = false, reason = false, cancel = false, cancelled_by = false,
    failures = false, losses = false, bad_gpus = false, crowdings = false, growths = false,
    fabric_waits = false, progress = false, progress_message = false, waiting_since = now, ends_as = false,
    preemptions = false, turns = false, fruitless_turns = false, best_progress = false, first_time_s = false,
    ran_ms = job.state ~= 'complete' and job.ran_ms or false,
    deadline = job.deadline and tonumber(job.deadline) > now and job.deadline or false,
  })
  redis.call('DEL', keys.RESULT .. job.id)
end)
