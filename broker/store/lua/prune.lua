-- Stops jobs as a cancel does, but they end as complete, and are marked as pruned.
-- ARGV: ids, the name of who prunes them, 1 if only an admin may retry them.
-- Returns, per job, what refused, or nil.
--#include outcomes

return change_each(ARGV[1], function(job)
  if job.once then return job.pool and 'warm' or 'interactive' end
  if job.pruned then return end
  if FINAL[job.state] or job.cancel then return job.state end
  -- The jobs after it would start before the ones that it waits for.
  if job.gate or job.unmet then return 'dependent' end
  update_job(job, {pruned = 1, bound_by = ARGV[3] == '1' and ARGV[2] or job.bound_by})
  stop_job(job, 'complete', 'pruned by ' .. ARGV[2])
end)
