-- Records a try to deliver a message, and pauses its receiver. A repeat does nothing, and nor does a sender whose lease has passed on.
-- The message is left alone if a job has ended since, which makes a new message.
-- ARGV: the subject, the lease_id that took it, the Delivery or '' for none, the ms until the next try or '' for none, the pause in ms.
--#include basics
local subject, lease_id, delivery, retry_ms, pause_ms = unpack(ARGV)
local digest = subject:match('^%S*')
local receiver = cjson.decode(redis.call('HGET', keys.RECEIVERS, digest) or '{}')
if receiver.lease_id ~= lease_id then return end

redis.call('HSET', keys.RECEIVERS, digest, cjson.encode({free_at = uptime() + pause_ms}))
if tonumber(redis.call('ZSCORE', keys.OUTBOX, subject)) ~= receiver.free_at then return end

if delivery ~= '' then
  -- It must outlast the tries, even where jobs are kept only briefly.
  redis.call('SET', keys.DELIVERY .. subject, delivery)
  expire_after(keys.DELIVERY .. subject, keep_for_or_a_day() + pause_ms)
end
if retry_ms == '' then
  redis.call('ZREM', keys.OUTBOX, subject)
else
  redis.call('ZADD', keys.OUTBOX, uptime() + retry_ms, subject)
end
