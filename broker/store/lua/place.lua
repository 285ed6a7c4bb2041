-- Starts a job where a user chose: queued → starting. The job may be one that waits outside the ready sets.
-- ARGV: placement, random text. Returns nil, the state that refused, or 'full'.
--#include placement
local placement = cjson.decode(ARGV[1])

local job = load_job(placement.job)
if not job then return 'expired' end
if job.state ~= 'queued' then
  -- The caller may be repeating this call after a lost reply.
  local repeated = job.attempt > 0 and string.find(job['attempt:' .. job.attempt], ARGV[2], 1, true)
  return not repeated and job.state
end
if not has_room(placement) then return 'full' end
dequeue(job)
place(job, placement, ARGV[2])
update_job(job, {held = false, fault = false, begin_at = false, gate = false})
wake_scheduler()
