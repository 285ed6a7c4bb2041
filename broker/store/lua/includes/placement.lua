--#include attempts

local function is_open_to(member)
  local host = redis.call('HMGET', keys.HOST .. member.host, 'status', 'drained', 'faults', 'driver_faults')
  local drained, faults = host[2] and cjson.decode(host[2]) or {}, host[3] and cjson.decode(host[3]) or {}
  local driver_faults = host[4] and cjson.decode(host[4]) or {}
  for _, booking in ipairs(member.bookings) do
    if drained[booking.uuid] or faults[booking.uuid] or driver_faults[booking.uuid] then return false end
  end
  return host[1] == 'active' and not drained.host
end

local function has_room(placement)
  for _, member in ipairs(placement.members) do
    if not is_open_to(member) then return false end
  end
  return has_capacity(placement.members)
end

local function count_start(owner)
  local number, at = string.match(redis.call('HGET', keys.STARTS, owner) or '0 0', '(.+) (.+)')
  number = number * 0.5 ^ (math.max(0, now - at) / (1000 * constants.STARTS_HALF_LIFE_S))
  redis.call('HSET', keys.STARTS, owner, string.format('%.3f %d', number + 1, now))
end

-- Books the members of a job that has left the queue, and sends their workers a wake-up message.
-- `salt` makes their tokens unguessable.
local function place(job, placement, salt)
  local attempt = {
    number = job.attempt + 1, members = placement.members, rationale = placement.rationale,
    placed_at = now,
  }
  for i, member in ipairs(attempt.members) do
    member.rank, member.usual_busy_percent = i - 1, placement.busy_percent
    member.token = table.concat({job.id, attempt.number, member.rank, salt}, '-')
    book(job, member, placement)
    wake_worker(job, member)
  end
  count_start(job.owner)
  set_state(job, 'starting', {
    attempt = attempt.number, ['attempt:' .. attempt.number] = cjson.encode(attempt),
  })
end
