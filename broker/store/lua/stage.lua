-- Keeps one chunk of a large submission until it is committed, or for an hour.
-- ARGV: submission token, chunk number (from 2), chunk.
local token, number, chunk = unpack(ARGV)
if redis.call('EXISTS', keys.RECEIPT .. token) == 0 then
  redis.call('HSET', keys.STAGED .. token, number, chunk)
  redis.call('EXPIRE', keys.STAGED .. token, 3600)
end
