-- Cancels jobs: queued, starting → cancelled; running → stopping, and cancelled once its last member ends.
-- ARGV: ids, the name of who cancels them, 1 to spare the jobs that have started, 1 if only an admin may retry them.
-- Returns, per job, the state that refused, or nil.
--#include outcomes

return change_each(ARGV[1], function(job)
  if ARGV[3] == '1' and (job.state == 'running' or job.state == 'stopping') then
    return 'running'
  elseif not FINAL[job.state] then
    if job.pruned or not job.cancel then update_job(job, {cancelled_by = ARGV[2]}) end
    stop_job(job, 'cancelled', 'cancelled by ' .. ARGV[2])
  elseif job.state ~= 'cancelled' then
    return job.state
  end
  if ARGV[4] == '1' then update_job(job, {bound_by = ARGV[2]}) end
end)
