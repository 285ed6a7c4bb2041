-- A group under --max-running has that many slots. A job needs one to enter its ready set.
--#include ready

local SLOTS_PER_BATCH = 250

local function take_back_slots(group, excess)
  local ids, moved = redis.call('SMEMBERS', keys.SLOTS .. group), 0
  table.sort(ids, function(a, b) return tonumber(a) > tonumber(b) end)
  for _, id in ipairs(ids) do
    if moved == math.min(excess, SLOTS_PER_BATCH) then break end
    local job = load_job(id)
    -- A job that has started keeps its slot.
    if job and job.state == 'queued' then
      dequeue(job)
      redis.call('SREM', keys.SLOTS .. group, id)
      enqueue(job)
      moved = moved + 1
    end
  end
  return moved
end

local function hand_out_slots(group, free)
  local next_jobs = redis.call('ZPOPMIN', keys.THROTTLED .. group, math.min(free, SLOTS_PER_BATCH))
  for i = 1, #next_jobs, 2 do
    local job = load_job(next_jobs[i])
    if job then enqueue(job) end
  end
  return #next_jobs / 2
end

-- Brings the number of slots that are taken nearer to the group's cap.
local function fit_slots_to_cap(group)
  local cap = tonumber(redis.call('HGET', keys.CAPS, group))
  local free = cap and cap - redis.call('SCARD', keys.SLOTS .. group) or 0
  local moved = free > 0 and hand_out_slots(group, free) or free < 0 and take_back_slots(group, -free)
  if moved == SLOTS_PER_BATCH then soon('slots', group) end
end

-- The latest cap holds for all of the group's capped jobs.
local function set_cap(group, cap)
  if tonumber(redis.call('HGET', keys.CAPS, group)) == cap then return end
  redis.call('HSET', keys.CAPS, group, cap)
  fit_slots_to_cap(group)
end
