-- A group under --max-running has that many slots. A job needs one to enter its ready set.
--#include ready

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

-- Brings the number of slots that are taken nearer to the group's cap.
local function fit_slots_to_cap(group)
  local cap = tonumber(redis.call('HGET', keys.CAPS, group))
  if not cap then return end
  local excess = redis.call('SCARD', keys.SLOTS .. group) - cap
  if excess <= 0 then return hand_out_slots(group, cap) end
  if take_back_slots(group, excess) == SLOTS_PER_BATCH then soon('slots', group) end
end

-- Sets the group's cap. The latest cap applies to all of the group's capped jobs.
local function set_cap(group, cap)
  if tonumber(redis.call('HGET', keys.CAPS, group)) == cap then return end
  redis.call('HSET', keys.CAPS, group, cap)
  fit_slots_to_cap(group)
end
