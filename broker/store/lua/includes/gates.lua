-- A gate holds back the jobs of one submission that have the same dependencies, so that M jobs after N jobs cost M + N
-- and not M × N. Its hash has a field for each dependency that has not ended, which is 1 if that job must complete, 0
-- if it need only end, and 2 if it is one of those of which one must not complete. It is 3 if the job need only start.
-- The field `failure` stays until a failure has happened. The field `broken` is set once the gate can no longer open.
-- A gate without a hash is open.
--#include jobs

-- A broken gate is kept long enough for the last jobs of a large submission to see that it is broken.
local BROKEN_KEPT_MS = 7 * 86400000

-- Sets a timer that is due now. Cascades can be long, so the scheduler runs them in batches.
local function soon(action, subject)
  redis.call('ZADD', keys.DELAYS, 0, action .. ':' .. subject)
  wake_scheduler()
end

local function break_gate(gate, why)
  redis.call('HSETNX', keys.GATE .. gate, 'broken', why)
  expire_after(keys.GATE .. gate, BROKEN_KEPT_MS)
end

-- Tells a gate how one of its dependencies has ended. `need` is the value of that job's field.
local function note_end(gate, id, need, state)
  if state == 'complete' then return end
  if need == '1' then break_gate(gate, 'job ' .. id .. ', which it needs, ended as ' .. state) end
  if need == '2' then redis.call('HDEL', keys.GATE .. gate, 'failure') end
end

local function break_if_nothing_can_fail(gate)
  if redis.call('HLEN', keys.GATE .. gate) == 1 and redis.call('HEXISTS', keys.GATE .. gate, 'failure') == 1 then
    break_gate(gate, 'it waits for a failure, and its dependencies completed')
  end
end

-- Puts the job at its gate and returns true, unless it has no gate or the gate is open.
local function is_gated(job)
  if not job.gate then return false end
  if redis.call('EXISTS', keys.GATE .. job.gate) == 0 then
    update_job(job, {gate = false, waiting_since = now})
    return false
  end
  redis.call('ZADD', keys.GATED .. job.gate, job.id, job.id)
  if redis.call('HEXISTS', keys.GATE .. job.gate, 'broken') == 1 then soon('gate', job.gate) end
  return true
end

-- Starts the cascade that tells gates of the job's start or end. The set of watchers is renamed, since the job may be
-- retried and watched again before the cascade is done.
local function tell(watchers, job, event)
  if redis.call('EXISTS', keys.WATCHERS .. watchers) == 0 then return end
  local name = table.concat({job.id, event, job.reopened or 0, job.attempt}, ' ')
  redis.call('RENAME', keys.WATCHERS .. watchers, keys.WATCHERS .. name)
  soon('cascade', name)
end

local function tell_of_start(job)
  tell(job.id .. ':start', job, 'started')
end

local function tell_watchers(job)
  tell_of_start(job)
  tell(job.id, job, job.state)
end
