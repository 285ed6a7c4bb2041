-- Holds jobs: queued, starting → queued. They stay outside the ready sets until they are released.
-- ARGV: ids, the name of an admin whose hold binds or ''. Returns, per job, the state that refused, or nil.
--#include attempts

return change_each(ARGV[1], function(job)
  if job.state ~= 'queued' and job.state ~= 'starting' then return job.state end
  if job.state == 'starting' then withdraw(job) else dequeue(job) end
  requeue(job, {held = 1, was_held = job.restored and 1, bound_by = ARGV[2] ~= '' and ARGV[2] or nil})
  pass_on_slot(job)
end)
