-- Gives jobs the uids of their owners, and moves what is kept by owner along with them.
-- ARGV: a list of [id, uid], the call's id. A job that has a uid keeps it.
--#include ready

local function move_score(from, to, member, new_member)
  local score = redis.call('ZSCORE', from, member)
  if not score then return end
  redis.call('ZREM', from, member)
  redis.call('ZADD', to, score, new_member or member)
end

local function move_field(key, from, to)
  local value = redis.call('HGET', key, from)
  if not value then return end
  redis.call('HDEL', key, from)
  redis.call('HSET', key, to, value)
end

local function move_to_group(job, old, new)
  move_score(keys.GROUP .. old, keys.GROUP .. new, job.id)
  if job.max_running then
    move_score(keys.THROTTLED .. old, keys.THROTTLED .. new, job.id)
    redis.call('SMOVE', keys.SLOTS .. old, keys.SLOTS .. new, job.id)
    redis.call('HSETNX', keys.CAPS, new, redis.call('HGET', keys.CAPS, old))
    soon('slots', new)
  end
  if redis.call('EXISTS', keys.GROUP .. old) == 0 then redis.call('HDEL', keys.CAPS, old) end
  if job.notify then
    local old_subject, subject = job.notify .. ' ' .. old, job.notify .. ' ' .. new
    move_score(keys.OUTBOX, keys.OUTBOX, old_subject, subject)
    move_score(keys.EXPIRING, keys.EXPIRING, keys.DELIVERY .. old_subject, keys.DELIVERY .. subject)
    redis.pcall('RENAME', keys.DELIVERY .. old_subject, keys.DELIVERY .. subject)
  end
end

return change_each(ARGV[1], function(job, target)
  if job.uid then return end
  local old_group = job.group and group_of(job)
  local sweep_ended_at = job.params and redis.call('ZSCORE', keys.SWEEPS, old_group)
  unindex(job)
  update_job(job, {uid = target[2]})
  index(job)
  if sweep_ended_at then redis.call('ZADD', keys.SWEEPS, sweep_ended_at, group_of(job)) end
  if job.group then move_to_group(job, old_group, group_of(job)) end
  if job.key then move_field(keys.KEYED, job.owner .. '\n' .. job.key, owner_of(job) .. '\n' .. job.key) end
  if tonumber(redis.call('HGET', keys.LAST, job.owner)) == job.id then
    move_field(keys.LAST, job.owner, owner_of(job))
    redis.call('HSET', keys.UIDS, job.owner, job.uid)
  end
  redis.call('HSETNX', keys.UIDS, job.owner, job.uid)
end)
