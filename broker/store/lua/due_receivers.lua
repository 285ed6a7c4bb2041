-- Lists the receivers that have a message due, and may be sent one now. It forgets the pauses and leases that have ended.
-- Returns the digest of each one's address, and then the address, or '' if its jobs have expired.
--#include basics
local passed_over, found = {}, {}
for digest, text in pairs(read_hash(keys.RECEIVERS)) do
  passed_over[digest] = cjson.decode(text).free_at > uptime()
  if not passed_over[digest] then redis.call('HDEL', keys.RECEIVERS, digest) end
end

for _, subject in ipairs(redis.call('ZRANGEBYSCORE', keys.OUTBOX, '-inf', uptime())) do
  local digest = subject:match('^%S*')
  if not passed_over[digest] then
    passed_over[digest] = true
    found[#found + 1], found[#found + 2] = digest, redis.call('GET', keys.BLOB .. digest) or ''
  end
end
return found
