-- Records a try to deliver a message. It does nothing if a job has ended since, which makes a new message.
-- ARGV: the subject, the end of the lease, the Delivery or '' for none, the ms until the next try or '' for none.
--#include basics
local subject, lease, delivery, retry_ms = unpack(ARGV)
if tonumber(redis.call('ZSCORE', keys.OUTBOX, subject)) ~= tonumber(lease) then return end

if delivery ~= '' then
  -- It must outlast the tries, even where jobs are kept only briefly.
  local kept_ms = math.max(redis.call('HGET', keys.META, 'keep_ms') or 0, 86400000)
  redis.call('SET', keys.DELIVERY .. subject, delivery, 'PX', string.format('%d', kept_ms))
end
if retry_ms == '' then
  redis.call('ZREM', keys.OUTBOX, subject)
else
  redis.call('ZADD', keys.OUTBOX, now + retry_ms, subject)
end
