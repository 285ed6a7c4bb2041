-- Lists the members that hold bookings on a host.
-- ARGV: host, identity. Returns the members as a flat hash, or 'unregistered'.

-- An idle worker sends nothing else, and would never learn that its server is no longer the primary.
if type(first_write) == 'table' and string.find(first_write.err, 'READONLY') then return first_write end
if redis.call('HGET', keys.HOST .. ARGV[1], 'identity') ~= ARGV[2] then return 'unregistered' end
return redis.call('HGETALL', keys.MEMBERS .. ARGV[1])
