-- Keeps new jobs off a host or a card, or lets them on again. Running jobs stay.
-- ARGV: host, a card's UUID or 'host', the reason or '' to resume.
-- Resuming a host also resumes its cards, except those whose driver reported a fault.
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

if redis.call('HEXISTS', keys.HOST .. host, 'inventory') == 0 then return end
if reason ~= '' then
  set_card_note(host, 'drained', part, reason)
  each_member(host, withdraw_if_drained)
else
  for _, field in ipairs({'drained', 'faults', 'driver_faults'}) do
    if part == 'host' and field ~= 'driver_faults' then redis.call('HDEL', keys.HOST .. host, field) end
    set_card_note(host, field, part, nil)
  end
end
wake_scheduler()
