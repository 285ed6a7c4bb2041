-- Lists the members that hold bookings on a host.
-- ARGV: host, identity. Returns the members as a flat hash, or 'unregistered'.
if redis.call('HGET', keys.HOST .. ARGV[1], 'identity') ~= ARGV[2] then return 'unregistered' end
return redis.call('HGETALL', keys.MEMBERS .. ARGV[1])
