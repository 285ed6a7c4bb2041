-- queued → starting, for each placement of a plan: books its members and knocks.
-- The plan came from a view that may be stale, so lease, job, host and capacity are checked again.
-- It stops at the first placement that fails, since the rest were planned around that one.
-- ARGV: leader token, placements, random text for the tokens. Returns how many were applied.
--#include attempts

local function is_open_to(member)
  local host = redis.call('HMGET', keys.HOST .. member.host, 'status', 'drained', 'faults')
  local drained, faults = cjson.decode(host[2] or '{}'), cjson.decode(host[3] or '{}')
  for _, booking in ipairs(member.bookings) do
    if drained[booking.uuid] or faults[booking.uuid] then return false end
  end
  return host[1] == 'active' and not drained.host
end

local function still_holds(placement)
  if not redis.call('ZSCORE', keys.READY .. placement.ready_set, placement.job) then
    return false
  end
  local hosts = {}
  for _, member in ipairs(placement.members) do
    if hosts[member.host] or not is_open_to(member) or not has_capacity(member) then return false end
    hosts[member.host] = true
  end
  return true
end

local function place(placement)
  local job = load_job(placement.job)
  local attempt = {
    number = job.attempt + 1, members = placement.members, rationale = placement.rationale,
    placed_at = now,
  }
  dequeue(job)
  for i, member in ipairs(attempt.members) do
    member.rank = i - 1
    member.token = table.concat({job.id, attempt.number, member.rank, ARGV[3]}, '-')
    book(job, member)
    knock(job, member)
  end
  set_state(job, 'starting', {
    attempt = attempt.number, ['attempt:' .. attempt.number] = cjson.encode(attempt),
  })
end

if not leads(ARGV[1]) then return 0 end
local placements = cjson.decode(ARGV[2])
for i, placement in ipairs(placements) do
  if not still_holds(placement) then
    wake_scheduler()
    return i - 1
  end
  place(placement)
end
return #placements
