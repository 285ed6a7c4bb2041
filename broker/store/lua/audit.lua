-- Adds an entry to the record of what admins have done.
-- ARGV: the AuditEntry, how many entries are kept, the call's id.
--#include basics
once(function()
  redis.call('RPUSH', keys.AUDIT, ARGV[1])
  redis.call('LTRIM', keys.AUDIT, -ARGV[2], -1)
end)
