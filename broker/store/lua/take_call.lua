-- Lets a warm process join its pool, hand in the call that it ran, and take the next one.
-- ARGV: pool, job id, 'join', 'take' or 'leave', the id of the call handed in or '', its outcome.
-- An outcome without a call says why the process could not load its function.
-- Returns a call's id and arguments, which a repeat returns again; or else the number of waiting calls; or -1 if the
-- process's job has ended.
--#include pools
local pool, id, step, handed_in, outcome = unpack(ARGV)
local processes = keys.WARM_PROCESSES .. pool

local state = redis.call('HGET', keys.JOB .. id, 'state')
if not state or FINAL[state] then return -1 end
if redis.call('HGET', keys.POOL .. pool, 'spare') == id then
  redis.call('HDEL', keys.POOL .. pool, 'spare')
end
local call = redis.call('HGET', processes, id) or ''
if handed_in ~= '' then
  end_call(handed_in, outcome)
  if call == handed_in then call = '' end
elseif outcome ~= '' then
  redis.call('HSET', keys.POOL .. pool, 'failure', outcome)
end

local arguments = call ~= '' and redis.call('HGET', keys.CALL .. call, 'arguments')
if step == 'take' then
  redis.call('HSETNX', keys.JOB .. id, 'loaded', 1)
  while not arguments and redis.call('LLEN', keys.CALLS .. pool) > 0 do
    call = redis.call('LPOP', keys.CALLS .. pool)
    arguments = redis.call('HGET', keys.CALL .. call, 'arguments')
    redis.call('ZREM', keys.DELAYS, 'call:' .. call)
  end
end
local current = arguments and call or ''
if redis.call('HGET', processes, id) ~= current then redis.call('HSET', processes, id, current) end
resize(pool)
return arguments and {call, arguments} or redis.call('LLEN', keys.CALLS .. pool)
