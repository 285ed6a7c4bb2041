-- A gate holds back the jobs of one submission that have the same dependencies, so that a sweep
-- after a sweep costs their sum and not their product. Its hash has a field for each dependency
-- that has yet to end, 1 if that must complete, and `broken` once one has not. No hash: it is open.
--#include jobs

-- Long enough for the last jobs of a large submission to find it so.
local BROKEN_KEPT_S = 7 * 86400

-- Cascades can be long, so the scheduler runs them in batches, as timers.
local function soon(action, subject)
  redis.call('ZADD', keys.TIMERS, now, action .. ':' .. subject)
  wake_scheduler()
end

local function break_gate(gate, id, state)
  redis.call('HSETNX', keys.GATE .. gate, 'broken', 'job ' .. id .. ', which it needs, ended as ' .. state)
  redis.call('EXPIRE', keys.GATE .. gate, BROKEN_KEPT_S)
end

-- True if the job now waits at its gate.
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

-- Under a name of its own, since the job may be retried, and watched anew, before this is done.
local function tell_watchers(job)
  if redis.call('EXISTS', keys.WATCHERS .. job.id) == 0 then return end
  local name = table.concat({job.id, job.state, job.reopened or 0}, ' ')
  redis.call('RENAME', keys.WATCHERS .. job.id, keys.WATCHERS .. name)
  soon('cascade', name)
end
