-- Removes a batch of the jobs that ended more than keep_for of uptime ago, and of the keys that have expired.
-- ARGV: leader id. Returns 1 if more may be due.
--#include removal

local BATCH = 200
if not leads(ARGV[1]) then return 0 end

local cutoff = uptime() - redis.call('HGET', keys.META, 'keep_ms')
local ids = redis.call('ZRANGEBYSCORE', keys.ENDED, '-inf', cutoff, 'LIMIT', 0, BATCH)
for _, id in ipairs(ids) do
  if not contain('job ' .. id, function() remove(load_job(id)) end) then
    -- A job that could not be removed must not block the jobs after it.
    redis.call('ZREM', keys.ENDED, id)
    for state in pairs(FINAL) do redis.call('ZREM', keys.STATE .. state, id) end
  end
end

local expired = redis.call('ZRANGEBYSCORE', keys.EXPIRING, '-inf', uptime(), 'LIMIT', 0, BATCH)
if #expired > 0 then
  redis.call('UNLINK', unpack(expired))
  redis.call('ZREM', keys.EXPIRING, unpack(expired))
end
return (#ids == BATCH or #expired == BATCH) and 1 or 0
