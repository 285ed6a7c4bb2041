-- Takes in what an agent has found about how a member shares its cards. model/busy.py explains the figures.
--#include attempts
--#include estimates

-- An early figure may be from the job's start, so it can only raise what the planner counts the member as.
local function take_busy(job, member, found)
  local is_news = found.busy_percent ~= member.busy_percent or found.busy_basis ~= member.busy_basis
  if not (found.busy_percent and is_news) then return end
  member.busy_percent, member.busy_basis = found.busy_percent, found.busy_basis
  local is_settled = found.busy_basis == 'settled'
  local least = not is_settled and member.usual_busy_percent or 0
  amend_assignment(member, 'busy_percent', math.max(found.busy_percent, least))
  if is_settled then learn_busy(job, found.busy_percent) end
  wake_scheduler()
end

-- Returns how much later a member's time limit comes, for the time that it has lost to its neighbours. That is a little
-- more than was reported, which lags. A turn or an interactive job loses nothing when its time is up, and gets no more.
local function extra_time_s(job, member, limit_s)
  if job.requeues or job.once or (member.slowed_s or 0) == 0 then return 0 end
  return math.min(math.ceil(member.slowed_s * (1 + constants.SLOWDOWN_STEP)) + 2, constants.MOST_EXTRA_LIMITS * limit_s)
end

-- A gang goes at the pace of its slowest member, so all of them have lost that time.
local function take_slowdown(job, attempt, slowed_s)
  for _, member in ipairs(attempt.members) do
    local assignment = decode_table(redis.call('HGET', keys.MEMBERS .. member.host, member.token))
    if assignment and slowed_s > (member.slowed_s or 0) then
      member.slowed_s = slowed_s
      amend_assignment(member, 'slowed_s', slowed_s)
      local extra_s = extra_time_s(job, member, assignment.time_s or 0)
      if extra_s > 0 then
        member.time_s = assignment.time_s + extra_s
        wake_worker(job, member)
      end
    end
  end
end
