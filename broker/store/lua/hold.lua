-- Holds jobs: queued, starting → queued. They stay outside the ready sets until they are released.
-- ARGV: ids. Returns, per job, the state that refused, or nil.
--#include attempts

return change_each(ARGV[1], function(job)
  if job.state ~= 'queued' and job.state ~= 'starting' then return job.state end
  if job.state == 'starting' then withdraw(job) else dequeue(job) end
  requeue(job, {held = 1})
  pass_on_slot(job)
end)
