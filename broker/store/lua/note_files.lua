-- Stores what a host's files take of its disk, and marks the members whose logs it has cut for that.
-- ARGV: host, identity, a FileUse, member tokens.
--#include hosts
local host = ARGV[1]

if not is_registered(host, ARGV[2]) then return end
redis.call('HSET', keys.HOST .. host, 'files', ARGV[3])
for _, token in ipairs(cjson.decode(ARGV[4])) do
  local job, attempt, member = find_member(token)
  if job then
    member.is_log_cut = true
    save_attempt(job, attempt)
  end
end
