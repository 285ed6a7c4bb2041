--#include end_job
--#include bookings

-- Returns an attempt, by default the latest. An attempt that cannot be read has no members.
local function load_attempt(job, number)
  number = tonumber(number or job.attempt)
  local attempt = decode_table(job['attempt:' .. number])
  if attempt and type(attempt.members) == 'table' then return attempt end
  return {number = number, members = {}}
end

local function save_attempt(job, attempt)
  update_job(job, {['attempt:' .. attempt.number] = cjson.encode(attempt)})
end

-- Frees the bookings of a member that its job's record no longer describes, and fails that job.
local function discard_member(host, token, job, number)
  local assignment = decode_table(redis.call('HGET', keys.MEMBERS .. host, token))
  redis.call('HDEL', keys.MEMBERS .. host, token)
  if assignment then
    assignment.host, assignment.token = host, token
    unbook(assignment)
  end
  if job and job.attempt <= tonumber(number) and job.state ~= 'queued' and not FINAL[job.state] then
    end_job(job, 'failed', 'its record was damaged while it ran')
    report_fault('Job ' .. job.id .. ' has a damaged record. Its processes on ' .. host .. ' were left to run.')
  end
end

-- Returns job, attempt and member, or nothing unless the member holds bookings on this host.
local function load_member(host, token)
  if redis.call('HEXISTS', keys.MEMBERS .. host, token) == 0 then return end
  local id, number, rank = string.match(token, '^(%d+)-(%d+)-(%d+)-')
  local job = load_job(id)
  local attempt = job and load_attempt(job, number)
  local member = attempt and attempt.members[rank + 1]
  if member then return job, attempt, member end
  discard_member(host, token, job, number)
end

-- Sends the member's worker a Celery message, in kombu's envelope.
local function wake_worker(job, member)
  local id = member.token .. (member.stop and '-stop' or '')
  redis.call('LPUSH', keys.CELERY .. member.queue, cjson.encode({
    body = string.format('[[%d, "%s"], {}, {}]', job.id, member.token),
    ['content-type'] = 'application/json',
    ['content-encoding'] = 'utf-8',
    headers = {task = 'vramq.tend', id = id},
    properties = {delivery_tag = id, delivery_info = {exchange = '', routing_key = member.queue}},
  }))
end

local function ask_to_stop(job, member, why)
  if member.phase ~= 'ended' and not member.stop then
    member.stop = why
    amend_assignment(member, 'stopping', true)
    wake_worker(job, member)
  end
end

-- Takes back a `starting` job's placement. Nobody claimed it, so it counts as no attempt.
local function withdraw(job)
  for _, member in ipairs(load_attempt(job).members) do
    unbook(member)
  end
  update_job(job, {['attempt:' .. job.attempt] = false, attempt = job.attempt - 1})
end

local function take_report(job, member, report, tail)
  member.pid = report.pid or member.pid
  if tail ~= '' then redis.call('HSET', keys.TAIL .. job.id, member.token, tail) end
  if member.rank == 0 and not member.abandoned then
    update_job(job, {figures = report.figures, changed_code = report.changed_code})
  end
  if report.progress and member.rank == 0 and not member.abandoned then
    local fraction = report.progress.fraction
    local fields = {progress = fraction, progress_message = report.progress.message or false}
    if fraction ~= tonumber(job.progress) then fields.progress_at = now end
    -- The rate is measured from the attempt's first report, or from the last report that went backwards.
    local fell = job.first_progress_at and fraction < tonumber(job.progress or 0)
    if fell and job.requeues then fields.progress_fell = 1 end
    if fell or not (job.progress and job.first_progress_at) then
      fields.first_progress, fields.first_progress_at = fraction, now
    end
    update_job(job, fields)
    return true
  end
end
