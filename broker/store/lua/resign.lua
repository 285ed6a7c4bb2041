-- Gives up the lease, so that the next scheduler need not wait for it to expire.
-- ARGV: leader id.
--#include basics
if leads(ARGV[1]) then redis.call('DEL', keys.LEASE) end
