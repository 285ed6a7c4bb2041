--#include internal_errors

local STATES, FINAL = states.STATES, states.FINAL_STATES
local KEPT_EVENTS = 10000
-- These fields of a job hold the digest of a blob.
local BLOB_FIELDS = {
  'shape', 'environment', 'after', 'sources', 'snapshot', 'script', 'notify', 'shared_payload', 'own_payload',
  'upload',
}

-- Every job must have these numbers. The values here replace any that is missing or is not a number.
local REQUIRED_NUMBERS = {attempt = 0, priority = 1, retries = 0, submitted_at = now}
local OPTIONAL_NUMBERS = {'begin_at', 'deadline', 'finished_at', 'max_running', 'ran_ms', 'waiting_since'}

local function indexed_state(id)
  for state in pairs(STATES) do
    if redis.call('ZSCORE', keys.STATE .. state, id) then return state end
  end
end

-- Returns the job, or nil. A damaged job is made usable, so that it can be cancelled and removed, and its `damage`
-- names a field that could not be read.
local function load_job(id)
  local job = read_hash(keys.JOB .. id)
  if not STATES[job.state] then job.state, job.damage = indexed_state(id), 'state' end
  if not job.state then return nil end
  for field, default in pairs(REQUIRED_NUMBERS) do
    if not tonumber(job[field]) then job[field], job.damage = default, field end
  end
  for _, field in ipairs(OPTIONAL_NUMBERS) do
    if job[field] and not tonumber(job[field]) then job[field], job.damage = nil, field end
  end
  if not job.owner then job.owner, job.damage = '', 'owner' end
  if not job.shape then job.shape, job.damage = '', 'shape' end
  job.id, job.attempt = tonumber(id), tonumber(job.attempt)
  return job
end

local function update_job(job, fields)
  write_hash(keys.JOB .. job.id, fields)
  for name, value in pairs(fields) do
    job[name] = value or nil
  end
end

-- Counts one user less of a blob, and removes it with its last.
local function release_blob(digest)
  if redis.call('HINCRBY', keys.BLOB_USERS, digest, -1) == 0 then
    redis.call('HDEL', keys.BLOB_USERS, digest)
    redis.call('DEL', keys.BLOB .. digest)
  end
end

-- Gives a job that is in no ready set another shape, which makes a new revision of it.
local function reshape(job, digest, text)
  if redis.call('HINCRBY', keys.BLOB_USERS, digest, 1) == 1 then redis.call('SET', keys.BLOB .. digest, text) end
  release_blob(job.shape)
  update_job(job, {shape = digest, revision = (job.revision or 0) + 1})
end

-- Adds an event for the job. With `from`, the event covers all ids from that one to the job's.
local function announce(job, from)
  redis.call('XADD', keys.EVENTS, 'MAXLEN', '~', KEPT_EVENTS, '*',
    'job', job.id, 'state', job.state, 'from', from or '')
end

local function dated_set(job)
  if not FINAL[job.state] then return keys.DATED .. 'live' end
  local met = job.state == 'complete' and tonumber(job.finished_at or now) <= tonumber(job.deadline)
  return keys.DATED .. (met and 'met' or 'missed')
end

-- Returns the same text as Owner.key in Python. In shared mode, a new account that takes a name is another owner.
local function owner_of(job)
  return job.owner .. (job.uid and '\t' .. job.uid or '')
end

local function group_of(job)
  return owner_of(job) .. '\n' .. job.group
end

local function count_in_sweep(job, change)
  local key = keys.SWEEP .. group_of(job)
  if redis.call('HINCRBY', key, job.state, change) == 0 then redis.call('HDEL', key, job.state) end
  local score = false
  for _, state in ipairs(redis.call('HKEYS', key)) do
    score = not FINAL[state] and '+inf' or score or now
  end
  if not score then
    redis.call('ZREM', keys.SWEEPS, group_of(job))
  elseif change > 0 then
    redis.call('ZADD', keys.SWEEPS, score, group_of(job))
  end
end

local function is_requeued(job)
  return job.state == 'queued' and (tonumber(job.attempt) or 0) > 0
end

local function unindex(job)
  if is_requeued(job) then redis.call('SREM', keys.REQUEUED, job.id) end
  redis.call('ZREM', keys.STATE .. job.state, job.id)
  if job.params then count_in_sweep(job, -1) else redis.call('ZREM', keys.SINGLES .. job.state, job.id) end
  if job.deadline then redis.call('SREM', dated_set(job), job.id) end
end

local function index(job)
  local score = FINAL[job.state] and job.finished_at or job.id
  redis.call('ZADD', keys.STATE .. job.state, score, job.id)
  if is_requeued(job) then redis.call('SADD', keys.REQUEUED, job.id) end
  if job.params then count_in_sweep(job, 1) else redis.call('ZADD', keys.SINGLES .. job.state, score, job.id) end
  if not job.deadline then return end
  redis.call('SADD', dated_set(job), job.id)
  if FINAL[job.state] or job.cancel then
    redis.call('ZREM', keys.TIMERS, 'deadline:' .. job.id)
  else
    redis.call('ZADD', keys.TIMERS, job.deadline, 'deadline:' .. job.id)
  end
end

local function set_state(job, state, fields)
  if job.state then unindex(job) end
  fields.state = state
  update_job(job, fields)
  index(job)
  announce(job)
end

-- Calls change(job, target) once for each target that exists, and collects what it refuses.
local function change_each(targets, change)
  return once(function()
    local refusals = {}
    for i, target in ipairs(cjson.decode(targets)) do
      local id = type(target) == 'table' and target[1] or target
      local ok, refusal = contain('job ' .. id, function()
        local job = load_job(id)
        return not job and 'expired' or change(job, target)
      end)
      refusals[i] = not ok and 'damaged' or refusal or false
    end
    return refusals
  end)
end
