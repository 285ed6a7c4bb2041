-- Takes a receiver's first message that is due, unless that receiver is paused or has a message on its way.
-- Both are free again after the lease, in case the sender dies. A repeat with the same lease_id returns the same message.
-- ARGV: the digest of the address, a lease_id, the lease in ms.
-- Returns the message's subject and its Delivery so far; or nil.
--#include basics
local digest, lease_id, lease_ms = unpack(ARGV)

local function first_due()
  for _, subject in ipairs(redis.call('ZRANGEBYSCORE', keys.OUTBOX, '-inf', uptime())) do
    if subject:match('^%S*') == digest then return subject end
  end
end

local receiver = cjson.decode(redis.call('HGET', keys.RECEIVERS, digest) or '{"free_at": 0}')
if receiver.lease_id ~= lease_id then
  local subject = receiver.free_at <= uptime() and first_due()
  if not subject then return false end
  receiver = {free_at = uptime() + lease_ms, lease_id = lease_id, subject = subject}
  redis.call('HSET', keys.RECEIVERS, digest, cjson.encode(receiver))
  redis.call('ZADD', keys.OUTBOX, receiver.free_at, subject)
end
return {receiver.subject, redis.call('GET', keys.DELIVERY .. receiver.subject)}
