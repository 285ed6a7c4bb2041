-- This check starts a script, so that no release changes a store whose format is not its own.
local format = tonumber(redis.call('HGET', keys.META, 'format') or keys.FORMAT)
if format ~= keys.FORMAT then return redis.error_reply(format > keys.FORMAT and 'NEWERFORMAT' or 'OLDERFORMAT') end
