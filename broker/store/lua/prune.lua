-- Stops jobs as a cancel does, but they end as complete, and are marked as pruned.
-- ARGV: ids, the name of who prunes them. Returns, per job, what refused, or nil.
--#include outcomes

return change_each(ARGV[1], function(job)
  if job.once then return job.pool and 'warm' or 'interactive' end
  if job.pruned then return end
  if FINAL[job.state] or job.cancel then return job.state end
  update_job(job, {pruned = 1})
  stop_job(job, 'complete', 'pruned by ' .. ARGV[2])
end)
