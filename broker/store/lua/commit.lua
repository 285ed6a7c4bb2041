-- Applies a plan. Placed jobs go queued → starting; preempted ones running → stopping.
-- The plan came from a view that may be stale, so lease, job, host and capacity are checked again.
-- It stops at the first placement that fails, since the rest were planned around that one.
-- ARGV: leader id, placements, preemptions, reservations ('' if unchanged), random text.
-- Returns how many placements were applied.
--#include placement
--#include outcomes

local function is_idle(job)
  for _, member in ipairs(load_attempt(job).members) do
    if member.phase ~= 'ended' and member.idle ~= 'overdue' then return false end
  end
  return job.state == 'running'
end

-- Returns the job's reason for stopping, or nil if there no longer is one. The second result is true if it ends the job.
local function why_preempted(job, for_job)
  local waiting = for_job ~= cjson.null and load_job(for_job)
  if for_job ~= cjson.null and not (waiting and waiting.state == 'queued' and not waiting.held) then return end
  if is_idle(job) then
    local need = waiting and 'job ' .. for_job .. ' needed them' or 'they are reserved'
    return 'its cards were idle past idle_limit, and ' .. need, true
  end
  -- The plan took it for idle, and it has since gone back to work.
  if not (job.preemptible or job.resumable or job.pool) then return end
  if not waiting then return 'preempted, since its cards are reserved' end
  if tonumber(waiting.priority) > job.priority - (job.pool and 1 or 0) then return 'preempted by job ' .. for_job end
  return job.resumable and 'yielded to the shorter job ' .. for_job
end

local function preempt(id, token, for_job)
  local job = load_job(id)
  local current = job and string.find(job['attempt:' .. job.attempt] or '', string.match(token, '%x+$'), 1, true)
  if not current then return end
  local reason, is_final = why_preempted(job, for_job)
  if not reason then
    return
  elseif is_final then
    stop_job(job, 'timed_out', reason)
  elseif job.state == 'starting' then
    withdraw(job)
    requeue(job, {})
  elseif job.state == 'running' then
    set_state(job, 'stopping', {reason = reason})
    stop_members(job, 'preempted')
  end
end

local function start(placement)
  -- The job leaves its set even if its record is damaged, or it would be planned again and again.
  leave_set(placement.ready_set, placement.job)
  local job = load_job(placement.job)
  if not job or job.state ~= 'queued' or job.held then return end
  if job.damage then return set_aside(job, 'its ' .. job.damage .. ' cannot be read') end
  place(job, placement, ARGV[5])
end

if not leads(ARGV[1]) then return 0 end
if ARGV[4] ~= '' then redis.call('HSET', keys.META, 'reservations', ARGV[4]) end
local placements = cjson.decode(ARGV[2])
for i, placement in ipairs(placements) do
  local waits = redis.call('ZSCORE', keys.READY .. placement.ready_set, placement.job)
  if not waits or not has_room(placement) then
    wake_scheduler()
    return i - 1
  end
  contain('job ' .. placement.job, start, placement)
end
for _, preemption in ipairs(cjson.decode(ARGV[3])) do
  contain('job ' .. preemption[1], preempt, unpack(preemption))
end
return #placements
