--#include attempts

-- Removes an ended job, and all data that no other job uses.
local function remove(job)
  for number = 1, job.attempt do
    for _, member in ipairs(load_attempt(job, number).members) do
      -- Its host never came back. If it does, whatever still runs counts as outside use.
      if member.phase ~= 'ended' then unbook(member) end
    end
  end
  for _, field in ipairs(BLOB_FIELDS) do
    if job[field] then release_blob(job[field]) end
  end
  if job.key then redis.call('HDEL', keys.KEYED, owner_of(job) .. '\n' .. job.key) end
  if job.group then
    redis.call('ZREM', keys.GROUP .. group_of(job), job.id)
    if redis.call('EXISTS', keys.GROUP .. group_of(job)) == 0 then redis.call('HDEL', keys.CAPS, group_of(job)) end
  end
  redis.call('ZREM', keys.DELAYS, 'forgive:' .. job.id)
  redis.call('ZREM', keys.ENDED, job.id)
  unindex(job)
  redis.call('DEL', keys.JOB .. job.id, keys.SPEC .. job.id, keys.RESULT .. job.id, keys.TAIL .. job.id,
    keys.HISTORY .. job.id, keys.CURVES .. job.id)
end
