-- Removes a batch of the jobs that ended more than keep_for ago, with all their data.
-- ARGV: leader token. Returns 1 if more may be due.
--#include removal
local BATCH = 200

if not leads(ARGV[1]) then return 0 end
local cutoff = now - redis.call('HGET', keys.META, 'keep_ms')
local room = BATCH
for state in pairs(FINAL) do
  for _, id in ipairs(redis.call('ZRANGEBYSCORE', keys.STATE .. state, '-inf', cutoff, 'LIMIT', 0, room)) do
    contain('job ' .. id, function() remove(load_job(id)) end)
    -- A job that could not be removed must not block the jobs after it.
    redis.call('ZREM', keys.STATE .. state, id)
    room = room - 1
  end
end
return room == 0 and 1 or 0
