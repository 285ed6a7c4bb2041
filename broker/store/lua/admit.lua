-- Creates the jobs of one staged chunk of a committed submission.
-- ARGV: submission token, chunk number. Returns the chunk's receipt, or nil if it failed.
--#include admission
--#include faults
local token, number = unpack(ARGV)

local committed = redis.call('SISMEMBER', keys.ADMITTING, token) == 1
  or redis.call('SISMEMBER', keys.OLD_ADMITTING, token) == 1
local chunk = committed and redis.call('HGET', keys.STAGED .. token, number)
if chunk then
  -- A chunk that fails is dropped too, or the scheduler would admit its first jobs again and again.
  contain('part of a submission', admit, token, number, chunk)
  redis.call('HDEL', keys.STAGED .. token, number)
end
if committed and redis.call('EXISTS', keys.STAGED .. token) == 0 then
  redis.call('DEL', keys.STAGED_PARTS .. token)
  redis.call('SREM', keys.ADMITTING, token)
  redis.call('SREM', keys.OLD_ADMITTING, token)
end
return redis.call('HGET', keys.RECEIPT .. token, number)
