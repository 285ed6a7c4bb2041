-- A pool is the warm processes of one function, and the calls that wait for them. Its hash has these fields:
-- `template` is the job that starts a process. `spare` is the id of such a job that has not joined yet.
-- `stunted` is set if a process could not load while others run, and `failure` is the outcome of a failed load.
--#include admission
--#include outcomes
--#include removal

-- An ended call is kept long enough for a caller to repeat a request whose reply was lost.
local ENDED_CALL_KEPT_S = 60

local function failure(message)
  return cjson.encode({error = message})
end

-- Sends the call's outcome to its caller, unless the call has already ended.
local function end_call(id, outcome)
  if redis.call('HDEL', keys.CALL .. id, 'arguments') == 0 then return end
  redis.call('EXPIRE', keys.CALL .. id, ENDED_CALL_KEPT_S)
  redis.call('ZREM', keys.DELAYS, 'call:' .. id)
  local replies = keys.REPLIES .. string.match(id, '^%x+')
  redis.call('XADD', replies, '*', 'call', id, 'outcome', outcome)
  -- A caller drops the replies that it has read. One that is silent may only be suspended, so the others stay for as
  -- long as a job's result would, and for at least a day.
  expire_after(replies, keep_for_or_a_day())
end

-- Queues one more warm process while calls outnumber the free processes, and drops it once no call waits.
local function resize(pool)
  local key, waiting = keys.POOL .. pool, redis.call('LLEN', keys.CALLS .. pool)
  local spare, stunted = unpack(redis.call('HMGET', key, 'spare', 'stunted'))
  local processes, free = redis.call('HVALS', keys.WARM_PROCESSES .. pool), 0
  for _, call in ipairs(processes) do
    if call == '' then free = free + 1 end
  end
  local job = spare and waiting == 0 and load_job(spare)
  if job and job.state == 'queued' then
    stop_job(job, 'cancelled', 'no call waits')
    remove(job)
    redis.call('HDEL', key, 'spare')
  elseif waiting > free and not spare and not (stunted and #processes > 0) then
    local template = cjson.decode(redis.call('HGET', key, 'template'))
    write_hash(key, {spare = create_job(template.row, template.blobs).id, stunted = false})
  elseif waiting == 0 and #processes == 0 and not spare then
    redis.call('DEL', key)
  end
end

local function withdraw_call(id, outcome)
  local pool = redis.call('HGET', keys.CALL .. id, 'pool')
  if not pool then return end
  end_call(id, outcome)
  if redis.call('LREM', keys.CALLS .. pool, 1, id) == 1 then resize(pool) end
end

-- Updates the pool after a warm process's job has ended. If the process could not load, a new one would fail too, so
-- the pool stops growing, or fails its waiting calls if no process is left.
local function lose_warm_process(id, pool)
  local key, job = keys.POOL .. pool, load_job(id)
  local call = redis.call('HGET', keys.WARM_PROCESSES .. pool, id)
  redis.call('HDEL', keys.WARM_PROCESSES .. pool, id)
  if redis.call('HGET', key, 'spare') == id then redis.call('HDEL', key, 'spare') end
  local cause = job and job.attempt > 0 and load_attempt(job).cause
  local why = 'its warm process, job ' .. id .. ', ended: ' .. (job and job.reason or 'no reason is known')

  if call and call ~= '' and cause == 'preempted' then
    redis.call('LPUSH', keys.CALLS .. pool, call)
  elseif call and call ~= '' then
    end_call(call, failure(why))
  end
  local load_failure = redis.call('HGET', key, 'failure')
  redis.call('HDEL', key, 'failure')
  if load_failure or job and job.state ~= 'complete' and not job.loaded and cause ~= 'lost' then
    if redis.call('EXISTS', keys.WARM_PROCESSES .. pool) == 1 then
      redis.call('HSET', key, 'stunted', 1)
    else
      for _, waiting in ipairs(redis.call('LRANGE', keys.CALLS .. pool, 0, -1)) do
        end_call(waiting, load_failure or failure(why))
      end
      redis.call('DEL', keys.CALLS .. pool)
    end
  end
  resize(pool)
end
