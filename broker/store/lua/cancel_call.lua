-- Cancels a call. A warm process that is running the call notices, and interrupts it.
-- ARGV: the call's id.
--#include pools
withdraw_call(ARGV[1], cjson.encode({cancelled = true}))
