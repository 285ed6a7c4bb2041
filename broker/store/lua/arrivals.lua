-- Finds the next jobs that will be ready at their --begin time. Those that then need a slot are left out.
-- ARGV: how many timers to search, how many jobs to find.
-- Returns a list of time, ids, and the ready set that those jobs will enter then. Also returns whether there are more.
--#include ready_sets

local ids, found, by_name = {}, {}, {}
for _, timer in ipairs(redis.call('ZRANGE', keys.TIMERS, 0, ARGV[1] - 1)) do
  ids[#ids + 1] = string.match(timer, '^begin:(%d+)$')
end
for i = 1, math.min(#ids, ARGV[2]) do
  local id = ids[i]
  local readable, job = pcall(load_job, id)
  if readable and job and job.begin_at and not job.max_running then
    local set = ready_set_of(job)
    local name = set .. ' ' .. job.begin_at
    if not by_name[name] then
      by_name[name] = {job.begin_at, {}, describe_set(set, 1)}
      found[#found + 1] = by_name[name]
    end
    table.insert(by_name[name][2], id)
  end
end
return {found, #ids > tonumber(ARGV[2])}
