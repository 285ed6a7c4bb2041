-- Removes ended jobs before they expire, and has the hosts remove their files.
-- ARGV: ids. Returns, per job, what refused, or nil.
--#include removal

local function remove_from(host, name)
  host = redis.call('HGET', keys.RENAMED, host) or host
  if redis.call('SISMEMBER', keys.HOSTS, host) == 1 then redis.call('SADD', keys.REMOVED .. host, name) end
end

local function is_a_file(job, field)
  if field == 'snapshot' then return true end
  local payload = decode_table(redis.call('GET', keys.BLOB .. job[field]))
  return payload and payload.host
end

return change_each(ARGV[1], function(job)
  if not FINAL[job.state] then return job.state end
  if may_still_run(job) then return 'may_still_run' end
  for number = 1, job.attempt do
    for _, member in ipairs(load_attempt(job, number).members) do
      remove_from(member.host, member.token)
    end
  end
  -- Any host may have a copy of these.
  for _, field in ipairs({'snapshot', 'shared_payload', 'own_payload', 'upload'}) do
    if job[field] and redis.call('HGET', keys.BLOB_USERS, job[field]) == '1' and is_a_file(job, field) then
      for _, host in ipairs(redis.call('SMEMBERS', keys.HOSTS)) do remove_from(host, job[field]) end
    end
  end
  remove(job)
  announce(job)
end)
