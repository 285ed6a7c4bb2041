-- Stops running jobs, to be queued again however they then exit: running → stopping. A job that has not started stays
-- as it is.
-- ARGV: ids, the name of who asks. Returns, per job, what refused, or nil.
--#include outcomes

return change_each(ARGV[1], function(job)
  if FINAL[job.state] or job.cancel then return job.state end
  if job.once then return job.pool and 'warm' or 'interactive' end
  if job.state == 'queued' or job.state == 'starting' then return end
  set_state(job, 'stopping', {requeued_by = ARGV[2], reason = 'requeued by ' .. ARGV[2]})
  stop_members(job, 'requeued')
end)
