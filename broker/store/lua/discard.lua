-- Drops what was staged for a submission, unless it has been committed.
-- ARGV: submission token.
local token = ARGV[1]
if redis.call('SISMEMBER', keys.ADMITTING, token) == 0 then
  redis.call('UNLINK', keys.STAGED .. token, keys.STAGED_PARTS .. token)
end
