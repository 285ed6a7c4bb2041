-- Keeps new jobs off a host or a card, or lets them on again. Running jobs stay.
-- ARGV: host, a card's UUID or 'host', the reason or '' to resume.
-- Resuming a host also resumes its cards, including those that were taken out for failures.
--#include hosts
local host, part, reason = unpack(ARGV)

-- A gang counts as running once any member is claimed, and is not withdrawn.
local function withdraw_if_drained(job, attempt, member)
  local is_drained = part == 'host'
  for _, booking in ipairs(member.bookings) do
    is_drained = is_drained or booking.uuid == part
  end
  if is_drained and job.state == 'starting' and attempt.number == job.attempt then
    withdraw(job)
    requeue(job, {})
  end
end

local record = read_hash(keys.HOST .. host)
if not record.inventory then return end
local drained, faults = cjson.decode(record.drained or '{}'), cjson.decode(record.faults or '{}')
if reason == '' then faults[part] = nil end
if reason == '' and part == 'host' then drained, faults = {}, {} end
drained[part] = reason ~= '' and reason or nil

redis.call('HSET', keys.HOST .. host, 'drained', cjson.encode(drained), 'faults', cjson.encode(faults))
if reason ~= '' then each_member(host, withdraw_if_drained) end
redis.call('SADD', keys.CHANGED_HOSTS, host)
wake_scheduler()
