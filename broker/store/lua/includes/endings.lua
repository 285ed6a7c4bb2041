--#include attempts

local MOST_REQUEUES_AFTER_LOSS = 3

local function succeeded(outcome)
  return outcome.cause == 'exited' and outcome.exit_code == 0
end

-- Decides what follows the current attempt, whose cause is set. A cancel beats a requeue.
local function conclude(job, attempt, finished_at)
  attempt.finished_at = finished_at
  save_attempt(job, attempt)
  local state, reason, budget, limit = 'failed', attempt.reason, 'failures', tonumber(job.retries)
  if succeeded(attempt) then
    state, limit = 'complete', 0
  elseif job.cancel then
    state, reason, limit = 'cancelled', job.cancel, 0
  elseif attempt.cause == 'time_limit' then
    state, limit = 'timed_out', 0
  elseif attempt.cause == 'lost' then
    budget, limit = 'losses', job.on_lost == 'fail' and 0 or MOST_REQUEUES_AFTER_LOSS
  end
  local used = tonumber(job[budget] or 0)
  if used < limit then
    requeue(job, {[budget] = used + 1, reason = 'attempt ' .. attempt.number .. ': ' .. reason})
  else
    end_job(job, state, reason, attempt.exit_code, finished_at)
  end
end

-- Lets the job go on without a member whose host is offline. Its bookings stay.
local function abandon(job, attempt, member)
  member.abandoned = true
  if attempt.finished_at then return save_attempt(job, attempt) end
  attempt.cause, attempt.reason = 'lost', 'host ' .. member.host .. ' went offline'
  conclude(job, attempt, now)
end

-- An abandoned member's host is back. Its job takes it again, unless that has ended or a newer
-- attempt was claimed; then the member must stop.
local function adopt(job, attempt, member)
  local newest_claimed = job.state == 'starting' and job.attempt - 1 or job.attempt
  if FINAL[job.state] or member.stop or newest_claimed ~= attempt.number then
    ask_to_stop(job, member, 'superseded')
  else
    if job.state == 'starting' then withdraw(job) else dequeue(job) end
    member.abandoned = false
    attempt.cause, attempt.reason, attempt.finished_at = nil, nil, nil
    local losses = math.max(0, (job.losses or 0) - 1)
    set_state(job, 'running', {losses = losses, reason = false, held = false})
  end
  save_attempt(job, attempt)
end
