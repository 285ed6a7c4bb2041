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

-- Returns the job that a member's token names, if there is one, and the member's attempt number and rank.
local function job_of(token)
  local id, number, rank = string.match(token, '^(%d+)-(%d+)-(%d+)-')
  local readable, job = pcall(load_job, id)
  return readable and job or nil, tonumber(number), tonumber(rank)
end

-- Returns job, attempt and member, or nothing if no job's record has a member with that token.
local function find_member(token)
  local job, number, rank = job_of(token)
  local attempt = job and load_attempt(job, number)
  local member = attempt and attempt.members[rank + 1]
  if member and member.token == token then return job, attempt, member end
end

-- A job can end while its host is offline, as by a cancel. Its processes there may then still run.
local function may_still_run(job)
  for number = 1, job.attempt do
    for _, member in ipairs(load_attempt(job, number).members) do
      if member.phase ~= 'ended' and not member.given_up then return true end
    end
  end
end

local function is_booked(host, token)
  return redis.call('HEXISTS', keys.MEMBERS .. host, token) == 1
end

-- Returns job, attempt and member, or nothing unless the member holds bookings on this host and its job's record
-- describes it.
local function load_member(host, token)
  if not is_booked(host, token) then return end
  local job, number, rank = job_of(token)
  local attempt = job and load_attempt(job, number)
  local member = attempt and attempt.members[rank + 1]
  if member then return job, attempt, member end
  report_internal_error('Job ' .. string.match(token, '^%d+') .. ' has a damaged record. It keeps its place on ' .. host
    .. ' until its processes end, and can be cancelled.')
end

-- Frees the bookings of a member that its job's record no longer describes, and ends that job. Call it only when the
-- member has no processes.
local function discard_member(host, token)
  if not is_booked(host, token) then return end
  local assignment = decode_table(redis.call('HGET', keys.MEMBERS .. host, token))
  redis.call('HDEL', keys.MEMBERS .. host, token)
  if assignment then
    assignment.host, assignment.token = host, token
    unbook(assignment)
  end
  local job, number = job_of(token)
  if job and job.attempt <= number and job.state ~= 'queued' and not FINAL[job.state] then
    end_job(job, job.ends_as or 'failed', job.cancel or 'its record was damaged while it ran')
  end
end

-- Sends the member's worker a Celery message, in kombu's envelope.
local function wake_worker(job, member)
  local id = member.token .. (member.stop and '-stop' or '')
  redis.call('LPUSH', keys.CELERY .. member.queue, cjson.encode({
    body = string.format('[[%d, "%s"], {}, {}]', job.id, member.token),
    ['content-type'] = 'application/json',
    ['content-encoding'] = 'utf-8',
    headers = {task = 'vramq.monitor', id = id},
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

-- Takes the time that a member's supervisor has counted, which is the one that its time limit goes by. It differs from
-- the time since the claim if the host was suspended, or if Redis's clock stepped. Returns true if that is news.
local function take_run_time(attempt, ran_ms, at)
  local uncounted_ms, started_uptime = at - attempt.started_at - ran_ms, uptime() - (now - at) - ran_ms
  local drift = math.abs(uncounted_ms - (attempt.uncounted_ms or 0))
  if math.max(drift, math.abs(started_uptime - attempt.started_uptime)) < 2000 then return false end
  attempt.uncounted_ms, attempt.started_uptime = uncounted_ms, started_uptime
  return true
end

local function run_time(attempt, at)
  return math.max(0, at - (attempt.started_at or at) - (attempt.uncounted_ms or 0))
end

local function take_report(job, member, report, tail)
  member.pid = report.pid or member.pid
  if tail ~= '' then redis.call('HSET', keys.TAIL .. job.id, member.token, tail) end
  if member.rank == 0 and not member.abandoned then
    update_job(job, {figures = report.figures, changed_code = report.changed_code})
    if report.history then redis.call('SET', keys.CURVES .. job.id, report.history) end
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
