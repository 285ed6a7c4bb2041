-- Commits a submission, and creates the jobs of its first chunk.
-- ARGV: submission token, number of chunks, first chunk.
-- Returns that chunk's receipt, or nil if a staged chunk is missing.
--#include admission
local token, chunks, first = ARGV[1], tonumber(ARGV[2]), ARGV[3]

local receipt = redis.call('HGET', keys.RECEIPT .. token, 1)
if receipt then return receipt end
if redis.call('HLEN', keys.STAGED .. token) ~= chunks - 1 then return false end

if chunks > 1 then
  redis.call('SADD', keys.ADMITTING, token)
  redis.call('PERSIST', keys.STAGED .. token)
end
return admit(token, 1, first)
