-- Takes the first message in the outbox that is due. It is due again after the lease, in case its sender dies.
-- ARGV: the lease in ms. Returns its subject, the end of the lease and its Delivery so far; or nil.
--#include basics
local subject = redis.call('ZRANGEBYSCORE', keys.OUTBOX, '-inf', now, 'LIMIT', 0, 1)[1]
if not subject then return false end

redis.call('ZADD', keys.OUTBOX, now + ARGV[1], subject)
return {subject, now + ARGV[1], redis.call('GET', keys.DELIVERY .. subject)}
