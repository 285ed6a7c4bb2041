-- queued, starting → cancelled; running → stopping, which its last member's end makes final.
-- ARGV: ids, the reason. Returns, per job, the state that refused, or nil.
--#include endings
local reason = ARGV[2]

return steer_each(ARGV[1], function(job)
  if job.state == 'queued' or job.state == 'starting' then
    if job.state == 'starting' then withdraw(job) else dequeue(job) end
    end_job(job, 'cancelled', reason)
  elseif job.state == 'running' then
    local attempt = load_attempt(job)
    set_state(job, 'stopping', {cancel = reason, reason = reason})
    for _, member in ipairs(attempt.members) do
      ask_to_stop(job, member, 'cancelled')
    end
    save_attempt(job, attempt)
    for _, member in ipairs(attempt.members) do
      local host = redis.call('HMGET', keys.HOST .. member.host, 'status', 'away')
      -- Under --on-lost wait, nothing else would ever end the job.
      if member.phase ~= 'ended' and host[1] == 'offline' and not host[2] then
        abandon(job, attempt, member)
      end
    end
  elseif job.state ~= 'stopping' and job.state ~= 'cancelled' then
    return job.state
  end
end)
