-- Claims a member: starting → running. A member is claimed once, and a later call returns that first claim.
-- ARGV: host, identity, member token, spool id, a free port, the log's path.
-- Returns the fields of a Claim, as store/members.py lists them; nil if the member is not wanted; 'port taken'; or
-- 'unregistered'.
--#include hosts
--#include turns
--#include pinning
local host, identity, token, spool_id, port, log = unpack(ARGV)

local function count_wait(job)
  local seconds = math.max(0, now - (job.waiting_since or job.submitted_at)) / 1000
  local bound = 'inf'
  for _, each in ipairs(constants.WAIT_BOUNDS_S) do
    if bound == 'inf' and seconds <= each then bound = each end
  end
  redis.call('HINCRBY', keys.TALLIES, 'wait:' .. job.priority .. ':' .. bound, 1)
  redis.call('HINCRBYFLOAT', keys.TALLIES, 'wait:' .. job.priority .. ':sum', seconds)
end

if not is_registered(host, identity) then return 'unregistered' end
local job, attempt, member = load_member(host, token)
if not job then return discard_member(host, token) end

if member.phase == 'placed' then
  if redis.call('HSETNX', keys.BOOKED .. host, 'port:' .. port, 1) == 0 then return 'port taken' end
  member.phase, member.spool_id, member.port, member.log = 'claimed', spool_id, tonumber(port), log
  attempt.started_at, attempt.started_uptime = attempt.started_at or now, attempt.started_uptime or uptime()
  save_attempt(job, attempt)
  if job.state == 'starting' then
    if attempt.number == (job.reopened_after or 0) + 1 and not job.unreachable_ms then count_wait(job) end
    if job.shared_payload then redis.call('DEL', keys.RESULT .. job.id) end
    if job.upload and not pinned_host(job) then pin(job, host) end
    local fields = {reason = false, changed_code = false}
    if not keeps_work(job) then
      fields.progress, fields.progress_message, fields.figures = false, false, false
    elseif job.first_progress_at then
      fields.first_progress, fields.first_progress_at, fields.progress_fell = false, false, false
    end
    set_state(job, 'running', fields)
    tell_of_start(job)
  end
end

local hosts = {}
for i, each in ipairs(attempt.members) do
  hosts[i] = each.host
end
local missing = false
for _, field in ipairs({'environment', 'sources', 'snapshot', 'script', 'shared_payload', 'own_payload', 'upload'}) do
  if job[field] and redis.call('EXISTS', keys.BLOB .. job[field]) == 0 then missing = field end
end
return {
  job.id, attempt.number, cjson.encode(member), redis.call('GET', keys.SPEC .. job.id),
  job.environment and redis.call('GET', keys.BLOB .. job.environment) or false,
  #attempt.members, (attempt.members[#attempt.members].layers or {})[2] or false,
  job.sources or false, job.snapshot or false, job.owner,
  {job.shared_payload, job.own_payload}, job.script or false, job.first_id or false, hosts,
  tonumber(job.uid) or false, missing, job.upload or false,
}
