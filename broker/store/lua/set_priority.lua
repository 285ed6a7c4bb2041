-- Moves waiting jobs to another priority. A running job takes it into its next attempt.
-- ARGV: ids, the priority. Returns, per job, the state that refused, or nil.
--#include ready

return steer_each(ARGV[1], function(job)
  if FINAL[job.state] then return job.state end
  if job.state == 'queued' then dequeue(job) end
  update_job(job, {priority = ARGV[2]})
  if job.state == 'queued' then enqueue(job) end
  announce(job)
end)
