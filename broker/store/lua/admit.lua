-- Creates the jobs of one staged chunk of a committed submission.
-- ARGV: submission id, chunk number or '' for the first that is left.
-- Returns the chunk's receipt, or nil if it failed.
--#include admission

local submission, number = unpack(ARGV)
local staged = keys.STAGED .. submission
if redis.call('SISMEMBER', keys.ADMITTING, submission) == 1 then
  if number == '' then number = redis.call('HINCRBY', staged, 'next', 1) - 1 end
  local chunk = redis.call('HGET', staged, number)
  -- A chunk that fails is dropped too, or the scheduler would admit its first jobs again and again.
  if chunk then contain('part of a submission', admit, submission, number, chunk) end
  redis.call('HDEL', staged, number)
  if redis.call('HINCRBY', staged, 'left', chunk and -1 or 0) <= 0 then close_submission(submission) end
end
return redis.call('HGET', keys.RECEIPT .. submission, number)
