-- Finds cards on which jobs fail that succeed elsewhere. Failures alone prove nothing against a
-- card: a broken sweep fails everywhere. One success on a card clears it.
--#include attempts

local PROOFS_NEEDED = 3
local MOST_SUSPICIONS = 1000
-- A retry keeps off the card that it failed on for a moment, or for longer while other jobs fail
-- there too. Else a bad card, being always free, would use up every job's retries.
local AVOID_MS, LONGEST_AVOID_MS = 15000, 3600000

-- Only an attempt on a single card points to a card.
local function only_card(attempt)
  local member = attempt.members[1]
  return #attempt.members == 1 and #member.bookings == 1 and member.bookings[1].uuid, member.host
end

local function note_failure(job, attempt)
  local uuid = only_card(attempt)
  if not uuid then return end
  if redis.call('HLEN', keys.FAILURES .. uuid) < MOST_SUSPICIONS then
    redis.call('HSETNX', keys.FAILURES .. uuid, job.id, 0)
    redis.call('EXPIRE', keys.FAILURES .. uuid, 86400)
  end
  update_job(job, {avoid = uuid, avoid_since = now})
  redis.call('ZADD', keys.TIMERS, now + AVOID_MS, 'forgive:' .. job.id)
end

local function forgive(job)
  if not job or not job.avoid then return end
  local suspect = redis.call('HLEN', keys.FAILURES .. job.avoid) > 1
  if job.state == 'queued' and suspect and now - job.avoid_since < LONGEST_AVOID_MS then
    return redis.call('ZADD', keys.TIMERS, now + AVOID_MS, 'forgive:' .. job.id)
  end
  if job.state == 'queued' then dequeue(job) end
  update_job(job, {avoid = false, avoid_since = false})
  if job.state == 'queued' then enqueue(job) end
end

local function take_out(host, uuid, proofs)
  if redis.call('EXISTS', keys.HOST .. host) == 0 then return end
  local faults = cjson.decode(redis.call('HGET', keys.HOST .. host, 'faults') or '{}')
  faults[uuid] = faults[uuid] or 'taken out, since jobs ' .. table.concat(proofs, ', ')
    .. ' failed on it and then completed elsewhere; `vramq resume` puts it back'
  redis.call('HSET', keys.HOST .. host, 'faults', cjson.encode(faults))
  redis.call('SADD', keys.CHANGED_HOSTS, host)
  redis.call('DEL', keys.FAILURES .. uuid)
end

local function note_success(job, attempt)
  for _, member in ipairs(attempt.members) do
    for _, booking in ipairs(member.bookings) do
      redis.call('DEL', keys.FAILURES .. booking.uuid)
    end
  end
  for number = 1, attempt.number - 1 do
    local uuid, host = only_card(load_attempt(job, number))
    if uuid and redis.call('HEXISTS', keys.FAILURES .. uuid, job.id) == 1 then
      redis.call('HSET', keys.FAILURES .. uuid, job.id, 1)
      local proofs = {}
      for id, proven in pairs(read_hash(keys.FAILURES .. uuid)) do
        if proven == '1' then proofs[#proofs + 1] = tonumber(id) end
      end
      table.sort(proofs)
      if #proofs >= PROOFS_NEEDED then take_out(host, uuid, proofs) end
    end
  end
end
