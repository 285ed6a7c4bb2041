-- queued, starting → cancelled; running → stopping, which its last member's end makes final.
-- ARGV: ids, the reason. Returns, per job, the state that refused, or nil.
--#include endings

return steer_each(ARGV[1], function(job)
  if not FINAL[job.state] then
    call_off(job, 'cancelled', ARGV[2])
  elseif job.state ~= 'cancelled' then
    return job.state
  end
end)
