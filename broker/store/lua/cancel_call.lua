-- Ends a call. A resident that is on it sees that, and interrupts it.
-- ARGV: the call's id.
--#include pools
withdraw_call(ARGV[1], cjson.encode({cancelled = true}))
