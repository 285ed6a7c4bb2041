-- Starts a job where a user chose: queued → starting. The job may be one that waits outside the ready sets.
-- ARGV: placement, the call's id, which is random. Returns nil, the state that refused, or 'full'.
--#include placement

return once(function()
  local placement = cjson.decode(ARGV[1])
  local job = load_job(placement.job)
  if not job then return 'expired' end
  if job.state ~= 'queued' then return job.state end
  if not has_room(placement) then return 'full' end
  dequeue(job)
  place(job, placement, ARGV[2])
  update_job(job, {held = false, bound_by = false, damage = false, begin_at = false, gate = false})
  wake_scheduler()
end)
