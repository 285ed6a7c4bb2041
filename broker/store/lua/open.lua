-- Creates the store if there is none.
-- ARGV: a new UUID. Returns the store's format, its UUID, and the step of an unfinished migration; or else the version
-- of a server that is too old.

-- Redis 7 names its version here. An ACL may hide that of an older one.
local info = not redis.REDIS_VERSION and redis.pcall('INFO', 'server')
local version, major, minor = string.match(type(info) == 'string' and info or '', 'redis_version:((%d+)%.(%d+)%S*)')
if version and major * 100 + minor < 602 then return version end

local meta = redis.call('HMGET', keys.META, 'format', 'uuid', 'migration')
if meta[1] then return meta end
redis.call('HSET', keys.META, 'format', keys.FORMAT, 'uuid', ARGV[1])
return {keys.FORMAT, ARGV[1], false}
