--#include jobs

-- All that the planner knows of a job: also its size after running out, and a card to avoid.
local function ready_set_of(job)
  return table.concat({
    job.priority, job.shape, job.grown_mb or '', job.least_mb or '', job.deadline or '', job.avoid or '',
  }, ':')
end

-- Puts a queued job where it waits: nowhere if held, else on a timer or in its ready set.
local function enqueue(job)
  if job.held then return end
  if job.begin_at and tonumber(job.begin_at) > now then
    redis.call('ZADD', keys.TIMERS, job.begin_at, 'begin:' .. job.id)
  else
    if job.begin_at then update_job(job, {begin_at = false, waiting_since = now}) end
    local set = ready_set_of(job)
    redis.call('ZADD', keys.READY .. set, job.id, job.id)
    redis.call('SADD', keys.READY_SETS, set)
    redis.call('SADD', keys.CHANGED_SETS, set)
  end
  wake_scheduler()
end

local function dequeue(job)
  local set = ready_set_of(job)
  if redis.call('ZREM', keys.READY .. set, job.id) == 1 then
    redis.call('SADD', keys.CHANGED_SETS, set)
    if redis.call('EXISTS', keys.READY .. set) == 0 then
      redis.call('SREM', keys.READY_SETS, set)
    end
  else
    redis.call('ZREM', keys.TIMERS, 'begin:' .. job.id)
  end
end

local function requeue(job, fields)
  set_state(job, 'queued', fields)
  enqueue(job)
end
