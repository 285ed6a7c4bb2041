-- Lets held jobs wait in the queue again. A live job that is not held stays as it is.
-- ARGV: ids, 1 if the caller is bound by admins, 1 to undo only what a restore did.
-- Returns, per job, what refused, or nil.
--#include ready

return change_each(ARGV[1], function(job)
  if FINAL[job.state] then return job.state end
  if ARGV[3] == '1' and (job.was_held or job.bound_by) then
    return update_job(job, {restored = false, was_held = false})
  end
  if job.bound_by and ARGV[2] == '1' then return 'bound' end
  if job.unmet then update_job(job, {unmet = false, reason = false}) end
  if job.held then
    requeue(job, {
      held = false, bound_by = false, damage = false, restored = false, was_held = false, waiting_since = now,
    })
  end
end)
