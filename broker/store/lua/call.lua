-- Queues calls of a warm function. A call that was already queued is left as it is.
-- ARGV: pool, its template or '', ms that a call may wait or 0, then each call's id and arguments.
-- Returns 1, or nil if the template is needed.
--#include pools
local pool, template, patience_ms = ARGV[1], ARGV[2], tonumber(ARGV[3])

if redis.call('HEXISTS', keys.POOL .. pool, 'template') == 0 then
  if template == '' then return false end
  redis.call('HSET', keys.POOL .. pool, 'template', template)
end
for i = 4, #ARGV, 2 do
  local id = ARGV[i]
  if redis.call('HSETNX', keys.CALL .. id, 'pool', pool) == 1 then
    redis.call('HSET', keys.CALL .. id, 'arguments', ARGV[i + 1])
    redis.call('RPUSH', keys.CALLS .. pool, id)
    if patience_ms > 0 then
      delay('call', id, patience_ms)
      wake_scheduler()
    end
  end
end
resize(pool)
return 1
