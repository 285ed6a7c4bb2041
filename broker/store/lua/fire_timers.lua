-- Acts on a batch of the timers that are due. Each is named ACTION:SUBJECT. Those for a time of day are in TIMERS, and
-- those for a length of uptime in DELAYS. A timer that fails is tried again later.
-- ARGV: leader id, the latest time of day that the leader believes it can be.
--#include hosts
--#include outcomes
--#include pools
--#include suspects

local actions = {}
local budget = 250
local POSTPONED_MS = 60000

-- Tells the gates that watched a job how it ended.
function actions.cascade(name)
  local id, state = string.match(name, '^(%d+) (%S+)')
  for _, gate in ipairs(redis.call('SPOP', keys.WATCHERS .. name, budget)) do
    local key = keys.GATE .. gate
    note_end(gate, id, redis.call('HGET', key, id), state)
    redis.call('HDEL', key, id)
    break_if_nothing_can_fail(gate)
    if redis.call('EXISTS', key) == 0 or redis.call('HEXISTS', key, 'broken') == 1 then soon('gate', gate) end
    budget = budget - 1
  end
  if redis.call('EXISTS', keys.WATCHERS .. name) == 1 then soon('cascade', name) end
end

-- Lets jobs through a gate that has opened, or cancels or holds those at one that is broken.
function actions.gate(gate)
  local broken = redis.call('HGET', keys.GATE .. gate, 'broken')
  if not broken and redis.call('EXISTS', keys.GATE .. gate) == 1 then return end
  for _, id in ipairs(redis.call('ZRANGE', keys.GATED .. gate, 0, budget - 1)) do
    redis.call('ZREM', keys.GATED .. gate, id)
    contain('job ' .. id, function()
      local job = load_job(id)
      if not job then return end
      if not broken then return enqueue(job) end
      if job.if_unmet ~= 'hold' then return end_job(job, 'cancelled', broken) end
      set_state(job, 'queued', {gate = false, held = 1, unmet = 1, reason = broken})
    end)
    budget = budget - 1
  end
  if redis.call('EXISTS', keys.GATED .. gate) == 1 then soon('gate', gate) end
end

function actions.begin(id)
  local job = load_job(id)
  if job and job.state == 'queued' then enqueue(job) end
end

function actions.deadline(id)
  local job = load_job(id)
  if job and not FINAL[job.state] then stop_job(job, 'timed_out', 'passed its deadline') end
end

actions.slots = fit_slots_to_cap

function actions.call(id)
  withdraw_call(id, cjson.encode({timed_out = true}))
end

-- Acts on the end of a warm process's job.
function actions.warm_end(subject)
  lose_warm_process(string.match(subject, '^(%d+) (.*)$'))
end

function actions.forgive(id)
  forgive(load_job(id))
end

-- Lets a job try again the hosts on which its folder or account could not be reached.
function actions.reach(id)
  local job = load_job(id)
  if job then move_job(job, {unreachable_on = false}) end
end

-- Removes a host that has been offline for as long as jobs are kept.
function actions.forget(host)
  if redis.call('EXISTS', keys.MEMBERS .. host) == 1 then return forget_later(host) end
  forget(host)
end

local function take_due(key, at)
  local timer = redis.call('ZRANGEBYSCORE', key, '-inf', at, 'LIMIT', 0, 1)[1]
  if timer then redis.call('ZREM', key, timer) end
  return timer
end

if not leads(ARGV[1]) then return end
while budget > 0 do
  local timer = take_due(keys.TIMERS, math.min(now, ARGV[2])) or take_due(keys.DELAYS, uptime())
  if not timer then break end
  local action, subject = string.match(timer, '^([^:]*):?(.*)$')
  if not contain('the timer ' .. timer, actions[action], subject) then delay(action, subject, POSTPONED_MS) end
  budget = budget - 1
end
