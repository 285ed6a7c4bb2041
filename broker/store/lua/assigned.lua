-- ARGV: host, identity. Returns the host's members as a flat hash, or 'unregistered'.
if redis.call('HGET', keys.HOST .. ARGV[1], 'identity') ~= ARGV[2] then return 'unregistered' end
return redis.call('HGETALL', keys.MEMBERS .. ARGV[1])
