-- Begins a migration, or goes on with one. Raising the format shuts out the daemons and clients of earlier releases.
-- The lease keeps two migrations apart.
-- ARGV: a token, the step that the caller has finished or '', the step that follows or '' at the end.
-- Returns the step to take; 'wait' while another holds the lease; or nil when the store is migrated.
local token, finished, following = unpack(ARGV)
local format, step = unpack(redis.call('HMGET', keys.META, 'format', 'migration'))
local holder = redis.call('PTTL', keys.LEASE) <= constants.LEASE_MS and redis.call('GET', keys.LEASE)
if tonumber(format) < keys.FORMAT then
  step, holder = 'copy', false
  redis.call('HSET', keys.META, 'format', keys.FORMAT, 'migration', step)
end
if not step then return false end
if holder and holder ~= token then return 'wait' end

if step == finished and following == '' then
  redis.call('HDEL', keys.META, 'migration')
  redis.call('DEL', keys.LEASE)
  return false
elseif step == finished then
  step = following
  redis.call('HSET', keys.META, 'migration', step)
end
redis.call('SET', keys.LEASE, token, 'PX', constants.LEASE_MS)
return step
