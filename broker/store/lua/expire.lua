-- Removes a batch of the jobs that ended longer ago than they are kept, and all that is theirs.
-- ARGV: leader token. Returns 1 if more may be due.
--#include attempts
local BATCH = 200

local function remove(job)
  for number = 1, job.attempt do
    for _, member in ipairs(load_attempt(job, number).members) do
      -- Its host never came back. If it does, whatever still runs counts as outside use.
      if member.phase ~= 'ended' then unbook(member) end
    end
  end
  for _, digest in ipairs({job.shape, job.environment}) do
    if redis.call('HINCRBY', keys.BLOB_USERS, digest, -1) == 0 then
      redis.call('HDEL', keys.BLOB_USERS, digest)
      redis.call('DEL', keys.BLOB .. digest)
    end
  end
  if job.key then redis.call('HDEL', keys.KEYED, job.owner .. '\n' .. job.key) end
  if job.group then redis.call('ZREM', keys.GROUP .. job.owner .. '\n' .. job.group, job.id) end
  if job.deadline then redis.call('SREM', dated_set(job), job.id) end
  redis.call('ZREM', keys.TIMERS, 'forgive:' .. job.id)
  redis.call('ZREM', keys.STATE .. job.state, job.id)
  redis.call('DEL', keys.JOB .. job.id, keys.SPEC .. job.id, keys.RESULT .. job.id, keys.TAIL .. job.id)
end

if not leads(ARGV[1]) then return 0 end
local cutoff = now - redis.call('HGET', keys.META, 'keep_ms')
local room = BATCH
for state in pairs(FINAL) do
  for _, id in ipairs(redis.call('ZRANGEBYSCORE', keys.STATE .. state, '-inf', cutoff, 'LIMIT', 0, room)) do
    remove(load_job(id))
    room = room - 1
  end
end
return room == 0 and 1 or 0
