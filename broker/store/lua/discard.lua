-- Drops what was staged for a submission, unless it has been committed.
-- ARGV: submission id.
local submission = ARGV[1]
if redis.call('SISMEMBER', keys.ADMITTING, submission) == 0 then
  redis.call('UNLINK', keys.STAGED .. submission, keys.STAGED_PARTS .. submission)
end
