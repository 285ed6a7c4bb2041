-- Stores what is new about a running member. With nothing new, it writes nothing.
-- ARGV: host, identity, member token, report, the log's tail or ''.
-- Returns the member; nil if it is not wanted; or 'unseated'.
--#include hosts
local host, identity, token, report, tail = unpack(ARGV)

if not seated(host, identity) then return 'unseated' end
local job, attempt, member = load_member(host, token)
if not job then return false end

local pid = member.pid
if take_report(job, member, cjson.decode(report), tail) then announce(job) end
if member.pid ~= pid then save_attempt(job, attempt) end
return cjson.encode(member)
