-- Retries jobs: a final state → queued, with the same id and fresh retry budgets. A passed deadline is dropped.
-- ARGV: a list of [id, number, new gate or false, new request], a change, and 1 if the caller is bound by admins.
-- See changes.lua. The number is how often the job had been retried when the caller saw it, so that two callers retry it
-- once. It is false if the job was live. Returns, per job, what refused, or nil.
--#include attempts
--#include changes

local change = cjson.decode(ARGV[2])

return change_each(ARGV[1], function(job, target)
  if target[2] ~= tonumber(job.reopened or 0) or not FINAL[job.state] then return job.state end
  if job.once then return job.pool and 'warm' or 'interactive' end
  if job.bound_by and ARGV[3] == '1' then return 'bound' end
  if job.on_lost ~= 'requeue' and may_still_run(job) then return 'may_still_run' end
  if is_outdated(job, target[4]) then return 'changed' end
  apply_change(job, change, target[4])
  redis.call('ZREM', keys.ENDED, job.id)
  requeue(job, {
    reopened = target[2] + 1, reopened_after = job.attempt, gate = target[3], unreachable_ms = false,
    finished_at = false, exit_code = false, reason = false, cancel = false, cancelled_by = false, bound_by = false,
    failures = false, losses = false, bad_gpus = false, crowdings = false, growths = false,
    fabric_waits = false, progress = false, progress_message = false, waiting_since = now, ends_as = false,
    pruned = false,
    preemptions = false, turns = false, fruitless_turns = false, best_progress = false, first_time_s = false,
    ran_ms = job.state ~= 'complete' and job.ran_ms or false,
    deadline = job.deadline and tonumber(job.deadline) > now and job.deadline or false,
  })
  redis.call('DEL', keys.RESULT .. job.id)
end)
