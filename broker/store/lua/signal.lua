-- Asks the members of running jobs to send a signal to their processes.
-- ARGV: ids, the signal's number, its recipient or ''. Returns, per job, what refused, or nil.
--#include attempts

-- Each signal takes room in the member's record and in its spool file.
local MOST_SIGNALS = 200

return change_each(ARGV[1], function(job)
  if job.state ~= 'running' then return job.state end
  if job.once then return job.pool and 'warm' or 'interactive' end
  local attempt = load_attempt(job)
  for _, member in ipairs(attempt.members) do
    member.signals = member.signals or {}
    if #member.signals >= MOST_SIGNALS then return 'flooded' end
    table.insert(member.signals, {tonumber(ARGV[2]), ARGV[3]})
    wake_worker(job, member)
  end
  save_attempt(job, attempt)
end)
