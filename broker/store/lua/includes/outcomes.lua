--#include attempts
--#include turns
--#include usage
--#include pinning

-- Causes that are not the job's fault have their own retry budgets. Each is a counter's field and its limit.
local BUDGETS = {
  lost = {'losses', 3},
  bad_gpu = {'bad_gpus', 3},
  crowded = {'crowdings', 3},
  out_of_memory = {'growths', 10},
  preempted = {'preemptions', math.huge},
}
-- These come to a wait of at least an hour for a fabric.
local FABRIC_WAITS, FABRIC_PAUSE_MS = 240, 15000

-- A job waits this long for a folder or an account that cannot be reached, as in an outage of NFS or LDAP.
local UNREACHABLE_MS = 300000

local function succeeded(outcome)
  return outcome.cause == 'exited' and outcome.exit_code == 0
end

-- Queues the job again, and keeps it off the host for a pause that grows. A lone member has run nothing, and so counts
-- as no attempt.
local function wait_until_reachable(job, attempt)
  if #attempt.members == 1 then
    update_job(job, {['attempt:' .. attempt.number] = false, attempt = attempt.number - 1})
  else
    save_attempt(job, attempt)
  end
  local waited_ms, hosts = tonumber(job.unreachable_ms or 0), attempt.failed_on
  if job.unreachable_on then
    hosts = job.unreachable_on .. ',' .. hosts
  else
    local pause_ms = math.min(2000 + math.floor(waited_ms / 4), 15000)
    delay('reach', job.id, pause_ms)
    waited_ms = waited_ms + pause_ms
  end
  requeue(job, {unreachable_on = hosts, unreachable_ms = waited_ms, reason = 'it waits: ' .. attempt.reason})
end

-- Ends or requeues the job after its current attempt, whose cause is set. A cancelled job is never requeued.
-- A job that ran out of memory runs again only with a `growth`.
local function conclude(job, attempt, finished_at)
  local growth = attempt.growth
  -- It ended at some time after the backup, and may well have completed.
  local is_in_doubt = job.restored and attempt.cause == 'lost'
  if is_in_doubt then finished_at = math.max(attempt.started_at or 0, math.min(finished_at, job.restored)) end
  if job.restored and not is_in_doubt then update_job(job, {restored = false}) end
  attempt.finished_at = finished_at
  local is_unreachable = attempt.cause == 'unreachable'
  -- A person at a terminal is better served by the error than by a wait.
  local may_wait = not (job.cancel or job.requeued_by or job.once and not job.pool)
  if is_unreachable and may_wait and tonumber(job.unreachable_ms or 0) < UNREACHABLE_MS then
    return wait_until_reachable(job, attempt)
  end
  if job.unreachable_ms then update_job(job, {unreachable_ms = false}) end
  attempt.waited_ms = attempt.waited_ms or math.max(0, attempt.placed_at - (job.waiting_since or job.submitted_at))
  if job.requeues and attempt.cause == 'time_limit' then attempt.reason = 'its turn ended' end
  if keeps_work(job) then add_turn(job, attempt) end
  contain('the usage of job ' .. job.id, count_usage, job, attempt)
  save_attempt(job, attempt)
  local state, reason, budget, limit = 'failed', attempt.reason, 'failures', tonumber(job.retries)
  local requeued_by = job.requeued_by
  if requeued_by then update_job(job, {requeued_by = false}) end
  if requeued_by and not job.cancel then
    reason, budget, limit = 'requeued by ' .. requeued_by, 'restarts', math.huge
  elseif succeeded(attempt) or job.pool and attempt.cause == 'preempted' then
    state, limit = 'complete', 0
    if job.pruned then update_job(job, {pruned = false}) end
  elseif job.cancel then
    state, reason, limit = job.ends_as or 'cancelled', job.cancel, 0
  elseif attempt.cause == 'time_limit' and job.requeues then
    local refusal = why_no_next_turn(job)
    state, reason, budget, limit = 'timed_out', refusal or reason, 'turns', refusal and 0 or math.huge
  elseif attempt.cause == 'time_limit' then
    state, limit = 'timed_out', 0
  elseif is_in_doubt and not job.once then
    budget, limit = 'restarts', math.huge
  elseif job.once or is_unreachable or attempt.cause == 'lost' and job.on_lost == 'fail' then
    limit = 0
  elseif attempt.cause == 'out_of_memory' and not growth then
    limit = 0
  elseif attempt.awaits_fabric then
    budget, limit = 'fabric_waits', FABRIC_WAITS
  elseif BUDGETS[attempt.cause] then
    budget, limit = unpack(BUDGETS[attempt.cause])
  end
  local used = tonumber(job[budget] or 0)
  if used < limit then
    if growth then update_job(job, {grown_mb = growth[1], least_mb = growth[2]}) end
    if budget == 'fabric_waits' then update_job(job, {begin_at = now + FABRIC_PAUSE_MS}) end
    requeue(job, {
      [budget] = used + 1, reason = 'attempt ' .. attempt.number .. ': ' .. reason,
      -- It keeps the wait that it had before, but the time that it ran does not count as waiting.
      waiting_since = now - attempt.waited_ms, held = is_in_doubt and 1 or nil,
    })
    if is_in_doubt then pass_on_slot(job) end
  else
    end_job(job, state, reason, attempt.exit_code, finished_at)
  end
end

-- Records how one member ended, and returns true once all have ended. The first member that fails sets the attempt's
-- cause, and the others are stopped. A later cause with its own budget replaces a plain exit, since it explains it.
local function take_outcome(job, attempt, member, outcome)
  local explains = attempt.cause == 'exited' and (BUDGETS[outcome.cause] or outcome.cause == 'unreachable')
  if not attempt.cause or succeeded(attempt) or explains then
    local rank = #attempt.members > 1 and 'rank ' .. member.rank .. ': ' or ''
    attempt.cause, attempt.exit_code, attempt.growth = outcome.cause, outcome.exit_code, outcome.growth
    attempt.awaits_fabric, attempt.killed_by = outcome.awaits_fabric, outcome.killed_by
    attempt.reason = outcome.reason and rank .. outcome.reason
    attempt.failed_on = outcome.cause == 'unreachable' and member.host or nil
  end
  -- The other members reach the time limit by themselves, and may need their notice to save.
  local over, has_failed = true, not succeeded(attempt) and attempt.cause ~= 'time_limit'
  for _, other in ipairs(attempt.members) do
    over = over and (other.phase == 'ended' or other.abandoned)
    if #attempt.members > 1 and has_failed then ask_to_stop(job, other, 'another member ended') end
  end
  if not over then save_attempt(job, attempt) end
  return over
end

local function lose(job, attempt, member, what_happened)
  if attempt.finished_at then return save_attempt(job, attempt) end
  local outcome = {cause = 'lost', reason = 'host ' .. member.host .. ' ' .. what_happened}
  if take_outcome(job, attempt, member, outcome) then conclude(job, attempt, now) end
end

-- Only a person's cancel ends such a wait, since what follows the job might run beside it. A warm process never waits,
-- so that its pool can start another.
local function waits_for_its_host(job)
  return job.on_lost == 'wait' and not job.pool and job.ends_as ~= 'cancelled'
end

-- Lets the job go on without a member whose host is offline. Its bookings stay.
local function abandon(job, attempt, member)
  member.abandoned = true
  -- Its folder is out of reach, so it may as well start afresh on another host.
  if job.pinned_to and not attempt.finished_at and job.pinned_to == pinned_host(job) then pin(job, nil) end
  lose(job, attempt, member, 'went offline')
end

local function stop_members(job, why)
  local attempt = load_attempt(job)
  for _, member in ipairs(attempt.members) do
    -- A preempted member may be in its notice period, which a cancel cuts short.
    if member.stop == 'preempted' then member.stop = nil end
    ask_to_stop(job, member, why)
  end
  save_attempt(job, attempt)
  return attempt
end

local function is_cut_off(job)
  for _, member in ipairs(load_attempt(job).members) do
    if member.is_cut_off then return true end
  end
end

-- Ends a live job as `state`: at once, or when its last member is gone.
local function stop_job(job, state, reason)
  -- A job that is still stopping after a prune ends as cancelled, so that what depends on it does not run.
  if job.pruned and state == 'cancelled' then update_job(job, {pruned = false, cancel = false}) end
  if job.state == 'queued' or job.state == 'starting' then
    if job.state == 'starting' then withdraw(job) else dequeue(job) end
    end_job(job, state, reason)
  elseif not job.cancel or state == 'cancelled' and job.ends_as == 'timed_out' and is_cut_off(job) then
    set_state(job, 'stopping', {cancel = reason, ends_as = state, reason = reason})
    local attempt = stop_members(job, state == 'complete' and 'cancelled' or state)
    for _, member in ipairs(attempt.members) do
      local host = redis.call('HMGET', keys.HOST .. member.host, 'status', 'away')
      if member.phase ~= 'ended' and host[1] == 'offline' and not host[2] and not waits_for_its_host(job) then
        abandon(job, attempt, member)
      end
    end
  end
end

-- Gives an abandoned member back to its job when its host returns. The member is stopped instead if the job has ended,
-- an admin has held it, or a newer attempt was claimed.
local function adopt(job, attempt, member)
  local newest_claimed = job.state == 'starting' and job.attempt - 1 or job.attempt
  if FINAL[job.state] or job.bound_by or member.stop or newest_claimed ~= attempt.number then
    ask_to_stop(job, member, 'superseded')
  else
    if job.state == 'starting' then withdraw(job) else dequeue(job) end
    member.abandoned, member.given_up = false, nil
    if job.upload and not pinned_host(job) then pin(job, member.host) end
    attempt.cause, attempt.reason, attempt.finished_at = nil, nil, nil
    local losses = math.max(0, (job.losses or 0) - 1)
    set_state(job, 'running', {losses = losses, reason = false, held = false, restored = false})
  end
  save_attempt(job, attempt)
end
