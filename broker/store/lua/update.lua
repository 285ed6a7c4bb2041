-- Changes jobs that have not ended. Of a job that has started, only the priority, deadline and time limit can change.
-- A `starting` job whose request changes is queued again.
-- ARGV: a list of [id, new request or false], the change. See changes.lua. Returns, per job, what refused, or nil.
--#include hosts
--#include changes
--#include neighbours
local change = cjson.decode(ARGV[2])

local function set_time_limit(job, attempt)
  for _, member in ipairs(attempt.members) do
    if member.phase ~= 'ended' then
      local assignment = decode_table(redis.call('HGET', keys.MEMBERS .. member.host, member.token)) or {}
      -- The job won its place with the earlier limit, so its run time is measured against that.
      update_job(job, {first_time_s = job.first_time_s or assignment.time_s})
      if assignment.turn and not job.requeues then
        assignment.turn.limit_s = change.time_s
        amend_assignment(member, 'turn', assignment.turn)
      end
      if change.time_s > (assignment.time_s or math.huge) then amend_assignment(member, 'is_quick', nil) end
      amend_assignment(member, 'time_s', change.time_s)
      member.time_s = change.time_s + extra_time_s(job, member, change.time_s)
      wake_worker(job, member)
    end
  end
  save_attempt(job, attempt)
end

-- Only a member's worker can give its supervisor a new limit. Without one, the old limit would end the job.
local function is_within_reach(attempt)
  for _, member in ipairs(attempt.members) do
    if member.phase ~= 'ended' and not is_live(member.host) then return false end
  end
  return true
end

return change_each(ARGV[1], function(job, target)
  local request = target[2]
  if FINAL[job.state] then return job.state end
  if request and job.pool then return 'warm' end
  if is_outdated(job, request) then return 'changed' end
  if job.state == 'starting' and request then
    withdraw(job)
    requeue(job, {})
  end
  if job.state == 'queued' then
    dequeue(job)
    apply_change(job, change, request)
    enqueue(job)
  else
    local attempt = load_attempt(job)
    if job.state == 'stopping' and (request or change.deadline) or change.resizes then return job.state end
    if change.time_s and not is_within_reach(attempt) then return 'host_silent' end
    local limit_s = change.time_s and change.time_s + extra_time_s(job, attempt.members[1] or {}, change.time_s)
    if limit_s and uptime() - attempt.started_uptime >= 1000 * limit_s then return 'past_limit' end
    apply_change(job, change, request)
    if change.time_s then set_time_limit(job, attempt) end
    for _, member in ipairs(attempt.members) do
      amend_assignment(member, 'priority', job.priority)
      amend_assignment(member, 'deadline', job.deadline)
    end
  end
  announce(job)
end)
