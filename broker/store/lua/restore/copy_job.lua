-- Returns a copy of a running member's job, which its host keeps in case the store is restored from an earlier backup.
-- ARGV: host, member token. Returns JSON for adopt.lua; or nil until all members of the attempt are claimed.
--#include attempts
local LARGEST_BLOB = 256 * 1024

local job, attempt = load_member(ARGV[1], ARGV[2])
if not job then return false end
for _, member in ipairs(attempt.members) do
  if member.phase == 'placed' then return false end
end
local blobs = {}
for _, field in ipairs(BLOB_FIELDS) do
  if job[field] and redis.call('STRLEN', keys.BLOB .. job[field]) <= LARGEST_BLOB then
    blobs[job[field]] = redis.call('GET', keys.BLOB .. job[field]) or nil
  end
end
return cjson.encode({
  restore_id = redis.call('HGET', keys.META, 'restore_id') or '', fields = read_hash(keys.JOB .. job.id),
  spec = redis.call('GET', keys.SPEC .. job.id), blobs = blobs,
  assignment = redis.call('HGET', keys.MEMBERS .. ARGV[1], ARGV[2]),
})
