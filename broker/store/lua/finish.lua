-- Ends a claimed member whose processes are gone, and frees its bookings. With the attempt's
-- last member, the job ends or is queued again. A repeated or stale call does nothing.
-- ARGV: host, identity, member token, outcome, last report, the log's tail, a call's result.
-- Returns 'unregistered', or nil.
--#include hosts
--#include outcomes
--#include estimates
--#include suspects
local host, identity, token, outcome, report, tail, result = unpack(ARGV)
outcome = cjson.decode(outcome)

if not is_registered(host, identity) then return 'unregistered' end
local job, attempt, member = load_member(host, token)
if not job then return discard_member(host, token) end
if member.phase ~= 'claimed' then return false end

if member.abandoned and outcome.cause ~= 'lost' then adopt(job, attempt, member) end
take_report(job, member, cjson.decode(report), tail)
member.phase, member.exit_code, member.cpu_s = 'ended', outcome.exit_code, outcome.cpu_s
unbook(member)
if attempt.finished_at then return save_attempt(job, attempt) end

if member.stop == 'preempted' and outcome.cause == 'stopped' then
  outcome.cause, outcome.reason = 'preempted', job.reason
end
-- A job that asked to be requeued says nothing by its exit status, about its cards or its length.
if job.requeued_by and outcome.cause == 'exited' then outcome.cause, outcome.reason = 'stopped', job.reason end
-- An Executor's call also has a result when it fails, which is its exception.
if result ~= '' and (succeeded(outcome) or job.shared_payload) and member.rank == 0 then
  redis.call('SET', keys.RESULT .. job.id, result)
end
if outcome.needs_mb then contain('job ' .. job.id, learn_peak, job, -outcome.needs_mb) end
if not take_outcome(job, attempt, member, outcome) then return end

local finished_at = math.max(attempt.started_at, now - outcome.ended_ago_ms)
if outcome.ran_ms then take_run_time(attempt, outcome.ran_ms, finished_at) end
-- The job must end even if nothing can be learned from it.
contain('job ' .. job.id, function()
  -- What is learned is the time that the job would have needed alone. That is unknown if it was never measured.
  local took_ms, is_hidden = run_time(attempt, finished_at), member.busy_basis == 'assumed'
  local ran_ms = (attempt.ran_before_ms or job.ran_ms or 0) + math.max(0, took_ms - 1000 * (member.slowed_s or 0))
  if is_hidden then doubt_busy(job, took_ms) end
  if succeeded(attempt) then
    note_success(job, attempt)
    if not (job.pool or is_hidden) then learn_run_time(job, ran_ms) end
    if not member.peak_is_partial then learn_peak(job, member.peak_vram_mb) end
    local is_brief = took_ms < 1000 * constants.LONGEST_START_S and member.bookings[1] and not member.simulated
    if not is_hidden and (member.busy_percent or is_brief) then learn_busy(job, member.busy_percent) end
  elseif attempt.cause == 'exited' then
    note_failure(job, attempt)
  elseif attempt.cause == 'time_limit' then
    -- Nobody knows how long it would have run, so it is taken to have been half way.
    learn_limit_ratio(job, 2 * ran_ms)
  end
end)
conclude(job, attempt, finished_at)
