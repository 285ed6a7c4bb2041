-- Converts a batch of jobs to format 2.
-- ARGV: a list of [id, its new spec or false], the last time of day at which the queue is known to have run, and the
-- model and size of each known card.
--#include pools

local last_ran, cards = tonumber(ARGV[2]), cjson.decode(ARGV[3])

-- Release 0.2.0 wrote a distant deadline into the name of a ready set with an exponent.
local function leave_misnamed_set(job)
  local name = string.gsub(ready_set_of(job), string.format(':%d:', job.deadline), ':' .. tonumber(job.deadline) .. ':')
  if name ~= ready_set_of(job) and leave_set(name, job.id) and job.state == 'queued' then enqueue(job) end
end

-- In shared mode a warm process reaches the new store through the API, and leaves after its call. In personal mode it
-- is shut out, so it is ended quickly, and its call must not run twice.
local function drain(job)
  local reason, is_shared = 'stopped for an upgrade', redis.call('HEXISTS', keys.META, 'shared') == 1
  local fields = is_shared and {reason = reason} or {reason = reason, cancel = reason, ends_as = 'complete'}
  set_state(job, 'stopping', fields)
  stop_members(job, is_shared and 'preempted' or 'shut_out')
  local call = redis.call('HGET', keys.WARM_PROCESSES .. job.pool, job.id) or ''
  if call ~= '' and not is_shared then end_call(call, failure('its warm process was ' .. reason)) end
  -- Its host may be upgraded much later, and the pool must not count on it meanwhile.
  if call == '' then redis.call('HDEL', keys.WARM_PROCESSES .. job.pool, job.id) end
end

-- The job was queued again when its host went offline. Unless that host was given up, it now waits for it.
local function wait_for_host(job)
  local attempt = load_attempt(job, job.state == 'starting' and job.attempt - 1 or job.attempt)
  local member = attempt.members[1]
  if #attempt.members == 1 and member.abandoned and member.phase ~= 'ended' and not (member.stop or member.given_up) then
    member.is_cut_off = true
    adopt(job, attempt, member)
  end
end

local function convert(id, spec)
  local job = load_job(id)
  if not job then return end
  if job.fault then update_job(job, {damage = job.fault, fault = false}) end
  if FINAL[job.state] then
    redis.call('ZADD', keys.ENDED, math.min(0, (job.finished_at or last_ran) - last_ran), id)
  end
  if is_requeued(job) then redis.call('SADD', keys.REQUEUED, id) end
  if spec then redis.call('SET', keys.SPEC .. id, spec) end
  -- An ended job gets the new default too, since it can be retried.
  if job.on_lost ~= 'fail' then update_job(job, {on_lost = 'wait'}) end
  -- Release 0.2.0 recorded who cancelled a job only in the words of the reason.
  update_job(job, {cancelled_by = job.cancelled_by or string.match(job.reason or '', '^cancelled by (.+)$')})
  if job.avoid_since then update_job(job, {avoid_since = 0}) end
  if job.deadline then leave_misnamed_set(job) end
  for number = 1, job.attempt do
    local attempt = load_attempt(job, number)
    if attempt.started_at and not attempt.started_uptime then
      attempt.started_uptime = math.min(0, attempt.started_at - last_ran)
      for _, member in ipairs(attempt.members) do
        local is_given_up = member.abandoned and redis.call('HGET', keys.HOST .. member.host, 'reason') == 'given up'
        member.given_up = is_given_up or nil
        -- A card that is no longer known counts as fully booked.
        if member.bookings[1] then
          member.card_model, member.card_mb = unpack(cards[member.bookings[1].uuid] or {'unknown'})
        end
      end
      if attempt.finished_at then count_usage(job, attempt) end
      save_attempt(job, attempt)
    end
  end
  if job.state == 'queued' or job.state == 'starting' then wait_for_host(job) end
  if job.pool and job.state == 'running' then drain(job) end
end

for _, target in ipairs(cjson.decode(ARGV[1])) do
  if redis.call('ZREM', keys.MIGRATING, target[1]) == 1 then contain('job ' .. target[1], convert, unpack(target)) end
end
