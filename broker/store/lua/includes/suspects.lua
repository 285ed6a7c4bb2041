-- Finds cards on which jobs fail that succeed elsewhere. Failures alone prove nothing against a
-- card: a broken sweep fails everywhere. One success on a card clears it.
--#include hosts

local PROOFS_NEEDED = 3
local MOST_SUSPICIONS = 1000
local REMEMBERED_S = 86400
-- A retry avoids the card that it failed on for a short time, or for longer while that card is suspected. Otherwise a
-- bad card, which is always free, would use up every job's retries.
local AVOID_MS, LONGEST_AVOID_MS = 15000, 900000

-- Returns the attempt's card and host. The card is false unless there is exactly one, which can then be blamed.
local function only_card(attempt)
  local member = attempt.members[1]
  return #attempt.members == 1 and #member.bookings == 1 and member.bookings[1].uuid, member.host
end

local function set_fault(host, uuid, reason)
  if redis.call('EXISTS', keys.HOST .. host) == 0 then return end
  set_card_note(host, 'faults', uuid, reason)
  redis.call('DEL', keys.FAILURES .. uuid)
end

-- Tells whether the job's failure counts against the card. Jobs that always fail once and then complete look like
-- victims of a bad card. If a job of the shape that got a card taken out fails on another card too, the first card is
-- put back and that shape's failures no longer count.
local function is_believed(job, uuid)
  local witness = read_hash(keys.WITNESS .. job.shape)
  if witness.card and witness.card ~= uuid then
    set_fault(witness.host, witness.card, nil)
    write_hash(keys.WITNESS .. job.shape, {flaky = 1, host = false, card = false})
    return false
  end
  return not witness.flaky
end

local function note_failure(job, attempt)
  local uuid = only_card(attempt)
  if not uuid or not is_believed(job, uuid) then return end
  if redis.call('HLEN', keys.FAILURES .. uuid) < MOST_SUSPICIONS then
    redis.call('HSETNX', keys.FAILURES .. uuid, job.id, 0)
    redis.call('EXPIRE', keys.FAILURES .. uuid, REMEMBERED_S)
  end
  update_job(job, {avoid = uuid, avoid_since = uptime()})
  delay('forgive', job.id, AVOID_MS)
end

local function proofs_against(uuid)
  local proofs = {}
  for id, proven in pairs(read_hash(keys.FAILURES .. uuid)) do
    if proven == '1' then proofs[#proofs + 1] = tonumber(id) end
  end
  table.sort(proofs)
  return proofs
end

-- In shared mode one person could stage the failures, so they must be those of several.
local function are_enough(proofs)
  if #proofs < PROOFS_NEEDED then return false end
  if redis.call('HEXISTS', keys.META, 'shared') == 0 then return true end
  local first
  for _, id in ipairs(proofs) do
    local owner = redis.call('HGET', keys.JOB .. id, 'owner')
    first = first or owner
    if owner and owner ~= first then return true end
  end
  return false
end

local function forgive(job)
  if not job or not job.avoid then return end
  local in_doubt = redis.call('HLEN', keys.FAILURES .. job.avoid) >= PROOFS_NEEDED
    or #proofs_against(job.avoid) > 0
  if job.state == 'queued' and in_doubt and uptime() - job.avoid_since < LONGEST_AVOID_MS then
    return delay('forgive', job.id, AVOID_MS)
  end
  move_job(job, {avoid = false, avoid_since = false})
end

local function note_success(job, attempt)
  for _, member in ipairs(attempt.members) do
    for _, booking in ipairs(member.bookings) do
      redis.call('DEL', keys.FAILURES .. booking.uuid)
    end
  end
  -- Attempts before a `vramq retry` do not count, since the user may have fixed the job.
  local first = (job.reopened_after or 0) + 1
  if attempt.number == first then redis.call('DEL', keys.WITNESS .. job.shape) end
  for number = first, attempt.number - 1 do
    local uuid, host = only_card(load_attempt(job, number))
    if uuid and redis.call('HEXISTS', keys.FAILURES .. uuid, job.id) == 1 then
      redis.call('HSET', keys.FAILURES .. uuid, job.id, 1)
      local proofs = proofs_against(uuid)
      if are_enough(proofs) then
        set_fault(host, uuid, 'taken out, since jobs ' .. table.concat(proofs, ', ')
          .. ' failed on it and then completed elsewhere; `vramq resume` puts it back')
        write_hash(keys.WITNESS .. job.shape, {host = host, card = uuid})
        redis.call('EXPIRE', keys.WITNESS .. job.shape, REMEMBERED_S)
      end
    end
  end
end
