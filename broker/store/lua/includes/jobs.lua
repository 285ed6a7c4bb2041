--#include basics

local FINAL = {complete = true, failed = true, timed_out = true, cancelled = true}
local KEPT_EVENTS = 10000

local function load_job(id)
  local job = read_hash(keys.JOB .. id)
  if not job.state then return nil end
  job.id, job.attempt = tonumber(id), tonumber(job.attempt)
  return job
end

local function update_job(job, fields)
  write_hash(keys.JOB .. job.id, fields)
  for name, value in pairs(fields) do
    job[name] = value or nil
  end
end

local function announce(job)
  redis.call('XADD', keys.EVENTS, 'MAXLEN', '~', KEPT_EVENTS, '*', 'job', job.id, 'state', job.state)
end

local function dated_set(job)
  if not FINAL[job.state] then return keys.DATED .. 'live' end
  local met = job.state == 'complete' and tonumber(job.finished_at) <= tonumber(job.deadline)
  return keys.DATED .. (met and 'met' or 'missed')
end

local function set_state(job, state, fields)
  if job.state then redis.call('ZREM', keys.STATE .. job.state, job.id) end
  if job.deadline then redis.call('SREM', dated_set(job), job.id) end
  fields.state = state
  update_job(job, fields)
  redis.call('ZADD', keys.STATE .. state, FINAL[state] and job.finished_at or job.id, job.id)
  if job.deadline then
    redis.call('SADD', dated_set(job), job.id)
    if FINAL[state] or job.cancel then
      redis.call('ZREM', keys.TIMERS, 'deadline:' .. job.id)
    else
      redis.call('ZADD', keys.TIMERS, job.deadline, 'deadline:' .. job.id)
    end
  end
  announce(job)
end

local function end_job(job, state, reason, exit_code, finished_at)
  set_state(job, state, {
    reason = reason or false, exit_code = exit_code or false, finished_at = finished_at or now,
    held = false, begin_at = false,
  })
end

-- Calls steer(job, target) for each target that exists, and collects what it refuses.
local function steer_each(targets, steer)
  local refusals = {}
  for i, target in ipairs(cjson.decode(targets)) do
    local job = load_job(type(target) == 'table' and target[1] or target)
    refusals[i] = not job and 'expired' or steer(job, target) or false
  end
  return refusals
end
