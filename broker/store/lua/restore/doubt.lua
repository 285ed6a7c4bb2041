-- Marks unfinished jobs as restored, since they may have run after the backup. Those that had not started are held.
-- One that had is held once its host reports that it no longer runs. Warm processes end, and their calls fail.
-- ARGV: ids, the time of the backup.
--#include pools

local function has_unclaimed_member(job)
  for _, member in ipairs(load_attempt(job).members) do
    if member.phase == 'placed' then return true end
  end
end

return change_each(ARGV[1], function(job)
  if FINAL[job.state] then return end
  if job.pool then
    for _, call in ipairs(redis.call('LRANGE', keys.CALLS .. job.pool, 0, -1)) do
      end_call(call, failure('the queue was restored from a backup'))
    end
    redis.call('DEL', keys.CALLS .. job.pool)
    return stop_job(job, 'cancelled', 'the queue was restored from a backup')
  end
  local fields = {restored = job.restored or ARGV[2], was_held = not job.restored and job.held or nil}
  if job.state == 'queued' then
    dequeue(job)
  elseif job.state ~= 'stopping' and has_unclaimed_member(job) then
    withdraw(job)
  else
    return update_job(job, fields)
  end
  fields.held = 1
  requeue(job, fields)
  pass_on_slot(job)
end)
