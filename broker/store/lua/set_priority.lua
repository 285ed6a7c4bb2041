-- Changes the priority of jobs. A running job's priority decides which jobs may preempt it.
-- ARGV: ids, the priority. Returns, per job, the state that refused, or nil.
--#include attempts

return change_each(ARGV[1], function(job)
  if FINAL[job.state] then return job.state end
  if job.state == 'queued' then dequeue(job) end
  update_job(job, {priority = ARGV[2]})
  if job.state == 'queued' then
    enqueue(job)
  else
    for _, member in ipairs(load_attempt(job).members) do
      amend_assignment(member, 'priority', job.priority)
    end
  end
  announce(job)
end)
