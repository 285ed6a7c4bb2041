-- Finds where queued jobs wait.
-- ARGV: ids. Returns, per queued job, the ready set that it is in or would enter, and the number of jobs ahead of it
-- there. Returns nil for any other job.
--#include ready
local found = {}
for i, id in ipairs(cjson.decode(ARGV[1])) do
  local readable, job = pcall(load_job, id)
  local set = readable and job and job.state == 'queued' and ready_set_of(job)
  found[i] = set and {set, redis.call('ZCOUNT', keys.READY .. set, '-inf', '(' .. id)} or false
end
return found
