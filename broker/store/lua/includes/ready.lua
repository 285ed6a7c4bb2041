--#include gates

-- Returns the name of the job's ready set, which holds all that the planner knows of the job.
local function ready_set_of(job)
  -- By default, Lua writes a number of 15 digits with an exponent.
  local deadline = job.deadline and string.format('%d', job.deadline) or ''
  local avoided = (job.avoid or '') .. (job.unreachable_on and '@' .. job.unreachable_on or '')
  return table.concat({
    job.priority, job.shape, job.grown_mb or '', job.least_mb or '', deadline, avoided,
  }, ':') .. (job.ran_ms and string.format(' %d', job.ran_ms) or '')
end

-- Reads a name that `ready_set_of` made. A part that the job lacks is empty.
local function parts_of(set)
  local part = {}
  part.priority, part.shape, part.grown_mb, part.least_mb, part.deadline, part.avoid, part.unreachable_on, part.ran_ms =
    string.match(set, '^(%d+):(%x*):(%d*):(%d*):(%d*):([^@ ]*)@?([^ ]*) ?(%d*)$')
  return part
end

-- Gives the job one of its group's slots, or makes it wait for one and returns true.
local function is_throttled(job)
  if not job.max_running then return false end
  local slots = keys.SLOTS .. group_of(job)
  local cap = redis.call('HGET', keys.CAPS, group_of(job))
  if redis.call('SISMEMBER', slots, job.id) == 1 then
    if tonumber(job.attempt) > 0 or redis.call('SCARD', slots) <= (tonumber(cap) or math.huge) then return false end
    -- The cap was lowered while the job was placed, and that placement has been withdrawn.
    redis.call('SREM', slots, job.id)
  end
  local first_in_line = tonumber(redis.call('ZRANGE', keys.THROTTLED .. group_of(job), 0, 0)[1]) or job.id
  if redis.call('SCARD', slots) < tonumber(cap) and job.id <= first_in_line then
    redis.call('SADD', slots, job.id)
    if job.throttled then update_job(job, {throttled = false, waiting_since = now}) end
    return false
  end
  redis.call('ZADD', keys.THROTTLED .. group_of(job), job.id, job.id)
  update_job(job, {throttled = 1})
  return true
end

-- Remembering the last set saves two writes for each job in a batch of similar jobs.
local last_filled

-- Puts a queued job where it waits: at a gate, nowhere if held, on a timer, for a slot, or in its
-- ready set.
local function enqueue(job)
  if is_gated(job) or job.held then return end
  if job.begin_at and tonumber(job.begin_at) > now then
    redis.call('ZADD', keys.TIMERS, job.begin_at, 'begin:' .. job.id)
  else
    if job.begin_at then update_job(job, {begin_at = false, waiting_since = now}) end
    if is_throttled(job) then return end
    local set = ready_set_of(job)
    redis.call('ZADD', keys.READY .. set, job.id, job.id)
    if job.waiting_since then redis.call('SADD', keys.UNEVEN_SETS, set) end
    if set ~= last_filled then
      redis.call('SADD', keys.READY_SETS, set)
      redis.call('SADD', keys.CHANGED_SETS, set)
      last_filled = set
    end
    -- The leader already knows that more jobs follow the set's heads, so this one changes no plan.
    if redis.call('ZRANK', keys.READY .. set, job.id) > constants.HEADS then return end
  end
  wake_scheduler()
end

-- Removes the job from a ready set, and returns whether it was there.
local function leave_set(set, id)
  if redis.call('ZREM', keys.READY .. set, id) == 0 then return false end
  redis.call('SADD', keys.CHANGED_SETS, set)
  if redis.call('EXISTS', keys.READY .. set) == 0 then
    redis.call('SREM', keys.READY_SETS, set)
    redis.call('SREM', keys.UNEVEN_SETS, set)
    last_filled = nil
  end
  return true
end

local function dequeue(job)
  if leave_set(ready_set_of(job), job.id) then return end
  if job.gate then
    redis.call('ZREM', keys.GATED .. job.gate, job.id)
  elseif job.throttled then
    redis.call('ZREM', keys.THROTTLED .. group_of(job), job.id)
    update_job(job, {throttled = false})
  else
    redis.call('ZREM', keys.TIMERS, 'begin:' .. job.id)
  end
end

local function requeue(job, fields)
  set_state(job, 'queued', fields)
  enqueue(job)
end

-- Changes fields that decide where the job waits, if it is queued.
local function move_job(job, fields)
  if job.state == 'queued' then dequeue(job) end
  update_job(job, fields)
  if job.state == 'queued' then enqueue(job) end
end

local SLOTS_PER_BATCH = 250

-- Gives the group's free slots to the jobs that are next in line.
local function hand_out_slots(group, cap)
  for _ = 1, SLOTS_PER_BATCH do
    local id = redis.call('SCARD', keys.SLOTS .. group) < cap and redis.call('ZPOPMIN', keys.THROTTLED .. group)[1]
    if not id then return end
    contain('job ' .. id, function()
      local job = load_job(id)
      if job then enqueue(job) end
    end)
  end
  soon('slots', group)
end

local function pass_on_slot(job)
  if not job.max_running or redis.call('SREM', keys.SLOTS .. group_of(job), job.id) == 0 then return end
  hand_out_slots(group_of(job), tonumber(redis.call('HGET', keys.CAPS, group_of(job))) or math.huge)
end

-- Holds a queued job that has left its ready set, since its record cannot be read.
local function set_aside(job, problem)
  set_state(job, 'queued', {held = 1, damage = problem})
  pass_on_slot(job)
  report_internal_error('Job ' .. job.id .. ' was set aside, since ' .. problem .. '. Cancel it, and submit it again.')
end
