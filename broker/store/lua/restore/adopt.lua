-- Takes in a member that a host has in its spool, if the store was restored from a backup that may be older.
-- ARGV: member token, the host's copy of its job or '', 1 if it runs or has left an exit status, and what
-- its supervisor has been told: {time_s, signals}.
-- Returns 1 if the host must stop it.
--#include outcomes
--#include removal
local token, copy, is_found = ARGV[1], decode_table(ARGV[2]), ARGV[3] == '1'
local restore_id, restored_uptime = unpack(redis.call('HMGET', keys.META, 'restore_id', 'restored_uptime'))

-- Tells whether the store's record is from before this member, and nobody has acted on the job since the restore.
local function is_behind(job, number)
  local ended_at = redis.call('ZSCORE', keys.ENDED, job.id)
  return job.attempt <= number and (job.restored or ended_at and tonumber(ended_at) <= tonumber(restored_uptime))
end

local function book_again(job, member)
  local assignment = cjson.decode(copy.assignment)
  book(job, member, assignment)
  amend_assignment(member, 'since', assignment.since)
  if member.stop then amend_assignment(member, 'stopping', true) end
  if member.port then redis.call('HSET', keys.BOOKED .. member.host, 'port:' .. member.port, 1) end
end

local function replace(old, id)
  -- The blobs are counted first, so that one which the copy lacks is not removed with the old record.
  for _, field in ipairs(BLOB_FIELDS) do
    local digest = copy.fields[field]
    if digest then redis.call('HINCRBY', keys.BLOB_USERS, digest, 1) end
    if digest and copy.blobs[digest] then redis.call('SET', keys.BLOB .. digest, copy.blobs[digest]) end
  end
  if old and old.state == 'queued' then dequeue(old) end
  if old then remove(old) end
  write_hash(keys.JOB .. id, copy.fields)
  redis.call('SET', keys.SPEC .. id, copy.spec)
  local job = load_job(id)
  update_job(job, {restored = now})
  index(job)
  if job.id > tonumber(redis.call('HGET', keys.META, 'last_id')) then redis.call('HSET', keys.META, 'last_id', id) end
  if job.key then redis.call('HSETNX', keys.KEYED, owner_of(job) .. '\n' .. job.key, id) end
  if job.uid then redis.call('HSETNX', keys.UIDS, job.owner, job.uid) end
  if job.group then redis.call('ZADD', keys.GROUP .. group_of(job), id, id) end
  if job.max_running then
    redis.call('HSETNX', keys.CAPS, group_of(job), job.max_running)
    redis.call('SADD', keys.SLOTS .. group_of(job), id)
  end
  for number = 1, job.attempt do
    local attempt = load_attempt(job, number)
    for _, member in ipairs(attempt.members) do
      if member.phase ~= 'ended' and attempt.finished_at then
        member.phase, member.given_up = 'ended', true
      elseif member.phase ~= 'ended' then
        book_again(job, member)
      end
    end
    if attempt.finished_at and not (old and load_attempt(old, number).finished_at) then
      attempt.counted_until = nil
      count_usage(job, attempt)
    end
    save_attempt(job, attempt)
  end
  announce(job)
end

-- The backup's older time limit must not end the member, and its next signal must count as new.
local function take_over_from_spool(member)
  local told = cjson.decode(ARGV[4])
  if told.time_s and told.time_s ~= member.time_s then
    local assignment = cjson.decode(redis.call('HGET', keys.MEMBERS .. member.host, token))
    if assignment.turn then
      assignment.turn.limit_s = told.time_s
      amend_assignment(member, 'turn', assignment.turn)
    end
    amend_assignment(member, 'is_quick', nil)
    amend_assignment(member, 'time_s', told.time_s)
    member.time_s = told.time_s
  end
  if #told.signals > #(member.signals or {}) then member.signals = told.signals end
end

-- The job is no longer in doubt once each member of its attempt is accounted for.
local function confirm(job, attempt, member)
  if not (is_found and job.restored) or attempt.finished_at then return end
  member.is_found = true
  if member.phase ~= 'ended' then take_over_from_spool(member) end
  save_attempt(job, attempt)
  for _, each in ipairs(attempt.members) do
    if not (each.is_found or each.phase == 'ended') then return end
  end
  update_job(job, {restored = false})
end

if not restore_id then return 0 end
if not find_member(token) then
  if copy and copy.restore_id == restore_id then return 0 end
  local old, number = job_of(token)
  if not copy or copy.fields.pool or old and not is_behind(old, number) then return 1 end
  replace(old, string.match(token, '^%d+'))
end
confirm(find_member(token))
return 0
