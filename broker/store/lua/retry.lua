-- A final state → queued, under the same id and with fresh retry budgets. A deadline that has
-- passed is dropped.
-- ARGV: triples of an id; the number that this reopening gets, so that a repeat does nothing, or
-- false for a job that the caller saw live; and its new gate, or false.
-- Returns, per job, the state that refused, or nil.
--#include ready

return change_each(ARGV[1], function(job, target)
  local number = target[2]
  if number and number <= tonumber(job.reopened or 0) then return end
  if not number or not FINAL[job.state] then return job.state end
  if job.once then return job.pool and 'warm' or 'interactive' end
  requeue(job, {
    reopened = number, reopened_after = job.attempt, gate = target[3],
    finished_at = false, exit_code = false, reason = false, cancel = false, cancelled_by = false,
    failures = false, losses = false, bad_gpus = false, crowdings = false, growths = false,
    progress = false, progress_message = false, waiting_since = now, ends_as = false,
    deadline = job.deadline and tonumber(job.deadline) > now and job.deadline or false,
  })
  redis.call('DEL', keys.RESULT .. job.id)
end)
