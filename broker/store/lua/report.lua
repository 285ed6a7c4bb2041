-- Stores what is new about a running member. With nothing new, it writes nothing.
-- Once every member of a gang is prepared, all are given the port that lets them start.
-- ARGV: host, identity, member token, report, the log's tail or ''.
-- Returns the member; nil if it is not wanted; or 'unregistered'.
--#include hosts
local host, identity, token, report, tail = unpack(ARGV)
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
if not job then return false end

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
if member.pid ~= pid or just_prepared then save_attempt(job, attempt) end
return cjson.encode(member)
