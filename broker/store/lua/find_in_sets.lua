-- ARGV: ids. Returns, per queued job, the ready set that it waits in or would, and how many jobs
-- of that set are ahead of it. Nil for any other job.
--#include ready
local found = {}
for i, id in ipairs(cjson.decode(ARGV[1])) do
  local readable, job = pcall(load_job, id)
  local set = readable and job and job.state == 'queued' and ready_set_of(job)
  found[i] = set and {set, redis.call('ZCOUNT', keys.READY .. set, '-inf', '(' .. id)} or false
end
return found
