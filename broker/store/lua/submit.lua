-- Commits a submission, and creates the jobs of its first chunk.
-- ARGV: submission id, number of chunks, first chunk, its large blobs.
-- Returns that chunk's receipt; nil if a staged chunk is missing; or the bytes that Redis lacks for the jobs.
--#include admission
--#include staging

local BYTES_PER_JOB = 1024
local submission, chunks, first = ARGV[1], tonumber(ARGV[2]), ARGV[3]
local staged, parts = keys.STAGED .. submission, keys.STAGED_PARTS .. submission

-- After the commit, the jobs are created whatever Redis's maxmemory says, so they must fit.
local function missing_bytes()
  local info = redis.pcall('INFO', 'memory')
  local most = type(info) == 'string' and tonumber(string.match(info, 'maxmemory:(%d+)')) or 0
  if most == 0 then return 0 end
  local needed = string.match(info, 'used_memory:(%d+)')
  for _, part in ipairs(redis.call('HVALS', parts)) do
    for _, jobs in pairs(cjson.decode(part)[2]) do needed = needed + jobs * BYTES_PER_JOB end
  end
  return needed - most
end

local receipt = redis.call('HGET', keys.RECEIPT .. submission, 1)
if receipt then return receipt end
if tonumber(redis.call('HGET', staged, 'left') or 0) ~= chunks - 1 then return false end
if chunks > 1 then
  local missing = missing_bytes()
  if missing > 0 then return missing end
  redis.call('SADD', keys.ADMITTING, submission)
  redis.call('HSET', staged, 'next', 2)
  redis.call('ZREM', keys.EXPIRING, staged, parts)
end
stage_blobs(submission, 4)
receipt = admit(submission, 1, first)
if chunks == 1 then close_submission(submission) end
return receipt
