-- Takes a batch of jobs out of a ready set that cannot be read. A job that belongs in another set is moved there, and
-- the others are set aside. Moving repairs the sets of release 0.2.0, which wrote distant deadlines into their names
-- with an exponent.
-- ARGV: leader token, the set, what is wrong with it.
--#include ready
local set, problem = ARGV[2], ARGV[3]

local function move(id)
  local job = load_job(id)
  if not job or job.state ~= 'queued' then return end
  if ready_set_of(job) == set then set_aside(job, problem) else enqueue(job) end
end

if not leads(ARGV[1]) then return end
for _, id in ipairs(redis.call('ZRANGE', keys.READY .. set, 0, 249)) do
  leave_set(set, id)
  contain('job ' .. id, move, id)
end
redis.call('SADD', keys.CHANGED_SETS, set)
wake_scheduler()
