-- Creates the store if there is none.
-- ARGV: this release's format, a new UUID. Returns the store's format and UUID.
local meta = redis.call('HMGET', keys.META, 'format', 'uuid')
if meta[1] then return meta end
redis.call('HSET', keys.META, 'format', ARGV[1], 'uuid', ARGV[2])
return ARGV
