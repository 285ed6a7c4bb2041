-- Sets aside a batch of the jobs of a ready set that cannot be read.
-- ARGV: leader id, the set, what is wrong with it.
--#include ready

local set, problem = ARGV[2], ARGV[3]

if not leads(ARGV[1]) then return end
for _, id in ipairs(redis.call('ZRANGE', keys.READY .. set, 0, 249)) do
  leave_set(set, id)
  contain('job ' .. id, function()
    local job = load_job(id)
    if job and job.state == 'queued' then set_aside(job, problem) end
  end)
end
redis.call('SADD', keys.CHANGED_SETS, set)
wake_scheduler()
