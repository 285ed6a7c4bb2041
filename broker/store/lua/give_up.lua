-- Marks a silent host as offline and all its jobs as lost, even if it was only away or they have --on-lost wait.
-- ARGV: host, 1 to remove it too. Returns the number of its members, or nil if it is live.
--#include hosts
--#include outcomes
local host = ARGV[1]

if is_live(host) then return false end
redis.call('HDEL', keys.HOST .. host, 'away')
redis.call('ZREM', keys.HEARTBEATS, host)
redis.call('SREM', keys.AWAITED, host)
set_status(host, 'offline', 'given up')
withdraw_unclaimed(host)
for _, token in ipairs(redis.call('HKEYS', keys.MEMBERS .. host)) do
  contain('member ' .. token, function()
    local job, attempt, member = load_member(host, token)
    if not job then return discard_member(host, token) end
    member.given_up = true
    abandon(job, attempt, member)
  end)
end
local members = redis.call('HLEN', keys.MEMBERS .. host)
if ARGV[2] == '1' then
  each_member(host, function(job, attempt, member)
    member.phase = 'ended'
    unbook(member)
    save_attempt(job, attempt)
  end)
  forget(host)
end
return members
