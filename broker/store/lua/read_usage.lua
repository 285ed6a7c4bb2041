-- Reads the totals of some days, as they are at one moment.
-- ARGV: the first day and the last. Returns how many attempts have been counted, the rows, and for each key its day and
-- its fields and values, on lines of their own.
local days = {}
for i, suffix in ipairs(redis.call('ZRANGEBYSCORE', keys.USAGE_DAYS, ARGV[1], ARGV[2])) do
  days[i] = {string.match(suffix, '^[^:]+'), table.concat(redis.call('HGETALL', keys.USAGE .. suffix), '\n')}
end
return {redis.call('HGET', keys.META, 'attempts_counted') or 0, redis.call('HGETALL', keys.USAGE_ROWS), days}
