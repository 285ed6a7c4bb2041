-- Stores what is new about a running member. With nothing new, it writes nothing.
-- Once every member of a gang is prepared, all are given the port that lets them start.
-- ARGV: host, identity, member token, report, the log's tail or '', the ms that it has run or ''.
-- Returns the member; nil if it is not wanted; or 'unregistered'.
--#include hosts
local host, identity, token, report, tail, ran_ms = unpack(ARGV)
report = cjson.decode(report)

local function release_gang(job, attempt)
  for _, member in ipairs(attempt.members) do
    if not member.prepared then return end
  end
  for _, member in ipairs(attempt.members) do
    member.master_port = attempt.members[1].port
    wake_worker(job, member)
  end
end

if not is_registered(host, identity) then return 'unregistered' end
local job, attempt, member = load_member(host, token)
if not job then
  -- Its host was removed from the queue, and has returned.
  local _, _, earlier = find_member(token)
  if earlier and earlier.given_up then
    earlier.stop = 'superseded'
    return cjson.encode(earlier)
  end
  -- A job whose record is damaged can still be cancelled.
  local damaged = is_booked(host, token) and job_of(token)
  return damaged and damaged.cancel and cjson.encode({host = host, queue = '', stop = 'cancelled'}) or false
end
member.stop = member.stop or job.damage and job.cancel and 'cancelled'

local pid = member.pid
local just_prepared = report.prepared and not member.prepared
if just_prepared then
  member.prepared = true
  if member.rank == 0 and job.prepares then
    update_job(job, {progress = job.best_progress or false, progress_message = false, first_progress_at = false})
  end
  if #attempt.members > 1 then release_gang(job, attempt) end
end
if take_report(job, member, report, tail) or just_prepared then announce(job) end
local has_drifted = ran_ms ~= '' and member.rank == 0 and take_run_time(attempt, tonumber(ran_ms), now)
for _, each in ipairs(has_drifted and attempt.members or {}) do
  amend_assignment(each, 'since', now - ran_ms)
end
if member.pid ~= pid or just_prepared or has_drifted then save_attempt(job, attempt) end
return cjson.encode(member)
