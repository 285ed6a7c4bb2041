--#include ready

-- Long enough for a submitter to repeat a call whose reply was lost.
local RECEIPT_MS = 600000

-- A blob that is not among `blobs` was uploaded under the submission's token.
local function create_job(row, blobs, token)
  local fields = row.fields
  local job = {id = redis.call('HINCRBY', keys.META, 'last_id', 1)}
  for _, field in ipairs(BLOB_FIELDS) do
    local digest = fields[field]
    if digest and redis.call('HINCRBY', keys.BLOB_USERS, digest, 1) == 1 then
      if blobs[digest] then
        redis.call('SET', keys.BLOB .. digest, blobs[digest])
      else
        redis.call('COPY', keys.UPLOAD .. token .. digest, keys.BLOB .. digest)
        redis.call('PERSIST', keys.BLOB .. digest)
      end
    end
  end
  redis.call('SET', keys.SPEC .. job.id, row.spec)
  if not fields.pool then redis.call('HSET', keys.LAST, fields.owner, job.id) end
  if fields.key then
    redis.call('HSET', keys.KEYED, fields.owner .. '\n' .. fields.key, job.id)
  end
  if fields.group then
    redis.call('ZADD', keys.GROUP .. group_of(fields), job.id, job.id)
  end
  fields.submitted_at, fields.attempt = now, 0
  fields.begin_at = row.begin_at or row.begin_in and now + row.begin_in
  fields.deadline = row.deadline_at or row.deadline_in and now + row.deadline_in
  requeue(job, fields)
  return job.id
end

-- Creates a chunk's jobs. Returns its receipt: JSON pairs of an id and whether its key was known.
local function admit(token, number, text)
  local chunk, receipt = cjson.decode(text), {}
  for i, row in ipairs(chunk.jobs) do
    local key = row.fields.key
    local known = key and redis.call('HGET', keys.KEYED, row.fields.owner .. '\n' .. key)
    receipt[i] = known and {tonumber(known), true} or {create_job(row, chunk.blobs, token), false}
  end
  receipt = cjson.encode(receipt)
  redis.call('HSET', keys.RECEIPT .. token, number, receipt)
  redis.call('PEXPIRE', keys.RECEIPT .. token, RECEIPT_MS)
  return receipt
end
