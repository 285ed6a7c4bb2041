-- Runs commands with no others between them. MULTI would do that too, but Redis refuses it over its maxmemory.
-- ARGV: for each command, the number of its words and then those words. Returns their replies.
local replies, at = {}, 1
while ARGV[at] do
  replies[#replies + 1] = redis.call(unpack(ARGV, at + 1, at + ARGV[at]))
  at = at + ARGV[at] + 1
end
return replies
