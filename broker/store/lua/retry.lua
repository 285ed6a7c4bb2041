-- A final state → queued, under the same id and with fresh retry budgets.
-- ARGV: pairs of an id and the end time that the caller saw, which makes a repeat do nothing.
-- Returns, per job, the state that refused, or nil.
--#include ready

return steer_each(ARGV[1], function(job, target)
  local seen = target[2]
  if seen == 0 then return job.state end
  if tonumber(job.finished_at) ~= seen then return end
  requeue(job, {
    finished_at = false, exit_code = false, reason = false, cancel = false,
    failures = false, losses = false, progress = false, progress_message = false,
  })
  redis.call('DEL', keys.RESULT .. job.id)
end)
