--#include slots

-- A receipt is kept long enough for a submitter to repeat a call whose reply was lost.
local RECEIPT_MS = 600000

-- Creates and queues one job. A blob that is not among `blobs` was staged under the submission's id.
local function create_job(row, blobs, submission)
  local fields = row.fields
  local job = {id = redis.call('HINCRBY', keys.META, 'last_id', 1)}
  for _, field in ipairs(BLOB_FIELDS) do
    local digest = fields[field]
    if digest then redis.call('HINCRBY', keys.BLOB_USERS, digest, 1) end
    if digest and redis.call('EXISTS', keys.BLOB .. digest) == 0 then
      -- A job whose blob is missing fails when it is claimed.
      local text = blobs[digest] or redis.call('HGET', keys.STAGED .. submission, 'blob:' .. digest)
      if text then redis.call('SET', keys.BLOB .. digest, text) end
    end
  end
  redis.call('SET', keys.SPEC .. job.id, row.spec)
  if fields.params then
    redis.call('HSETNX', keys.RECEIPT .. submission, 'first_id', job.id)
    fields.first_id = redis.call('HGET', keys.RECEIPT .. submission, 'first_id')
  end
  if not fields.pool then redis.call('HSET', keys.LAST, owner_of(fields), job.id) end
  if fields.uid then redis.call('HSET', keys.UIDS, fields.owner, fields.uid) end
  if fields.key then
    redis.call('HSET', keys.KEYED, owner_of(fields) .. '\n' .. fields.key, job.id)
  end
  if fields.group then
    redis.call('ZADD', keys.GROUP .. group_of(fields), job.id, job.id)
  end
  if fields.max_running then set_cap(group_of(fields), fields.max_running) end
  fields.submitted_at, fields.attempt = now, 0
  fields.begin_at = row.begin_at or row.begin_in and now + row.begin_in
  fields.deadline = row.deadline_at or row.deadline_in and now + row.deadline_in
  requeue(job, fields)
  return job
end

-- Copies a job that was just created and is ready, with a few commands for all its copies together.
local function copy_job(job, copies, receipt)
  local last = redis.call('HINCRBY', keys.META, 'last_id', #copies)
  local specs, by_id, source = {}, {}, keys.JOB .. job.id
  for i, copy in ipairs(copies) do
    local id = string.format('%d', last - #copies + i)
    redis.call('COPY', source, keys.JOB .. id)
    if copy[2] then redis.call('HSET', keys.JOB .. id, 'params', copy[2]) end
    specs[2 * i - 1], specs[2 * i], by_id[2 * i - 1], by_id[2 * i] = keys.SPEC .. id, copy[1], id, id
    receipt[#receipt + 1] = '[' .. id .. ',false]'
  end
  announce({id = last, state = 'queued'}, job.id + 1)
  redis.call('MSET', unpack(specs))
  redis.call('HSET', keys.LAST, owner_of(job), last)
  for _, field in ipairs(BLOB_FIELDS) do
    if job[field] then redis.call('HINCRBY', keys.BLOB_USERS, job[field], #copies) end
  end
  redis.call('ZADD', keys.READY .. ready_set_of(job), unpack(by_id))
  redis.call('ZADD', keys.STATE .. 'queued', unpack(by_id))
  if job.group then redis.call('ZADD', keys.GROUP .. group_of(job), unpack(by_id)) end
  if job.params then count_in_sweep(job, #copies) else redis.call('ZADD', keys.SINGLES .. 'queued', unpack(by_id)) end
end

-- Creates a chunk's jobs. Returns its receipt: JSON pairs of an id and whether its key was known.
local function admit(submission, number, text)
  local chunk, receipt = cjson.decode(text), {}
  for _, row in ipairs(chunk.jobs) do
    -- A submitter that reaches the Redis of a shared queue itself names its owner without a uid.
    row.fields.uid = row.fields.uid or redis.call('HGET', keys.UIDS, row.fields.owner) or nil
    local key = row.fields.key
    local known = key and redis.call('HGET', keys.KEYED, owner_of(row.fields) .. '\n' .. key)
    local job = not known and create_job(row, chunk.blobs, submission)
    receipt[#receipt + 1] = string.format('[%d,%s]', known or job.id, tostring(not job))
    if #row.copies > 0 then copy_job(job, row.copies, receipt) end
  end
  receipt = '[' .. table.concat(receipt, ',') .. ']'
  redis.call('HSET', keys.RECEIPT .. submission, number, receipt)
  return receipt
end

-- Ends a submission whose chunks have all been admitted.
local function close_submission(submission)
  redis.call('UNLINK', keys.STAGED .. submission, keys.STAGED_PARTS .. submission)
  redis.call('SREM', keys.ADMITTING, submission)
  expire_after(keys.RECEIPT .. submission, RECEIPT_MS)
end
