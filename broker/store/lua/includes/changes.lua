--#include gates

-- A request holds the digest and text of a job's new shape, its new spec, and the revision of the job that they were
-- made from. It is false if the change needs none.
local function is_outdated(job, request)
  return request and request[4] ~= tonumber(job.revision or 0)
end

-- Writes what `update` or `retry` changes into a job that is in no ready set. `change` is a Change from
-- store/job_changes.py.
local function apply_change(job, change, request)
  if change.priority then update_job(job, {priority = change.priority}) end
  if change.deadline then
    unindex(job)
    update_job(job, {deadline = string.format('%d', change.deadline)})
    index(job)
  end
  if change.max_running then
    update_job(job, {max_running = change.max_running})
    if job.state ~= 'queued' and not FINAL[job.state] then redis.call('SADD', keys.SLOTS .. group_of(job), job.id) end
    redis.call('HSET', keys.CAPS, group_of(job), change.max_running)
    soon('slots', group_of(job))
  end
  if change.sets_vram then update_job(job, {grown_mb = false, least_mb = false}) end
  if request then
    local digest, shape, spec = unpack(request)
    reshape(job, digest, shape)
    redis.call('SET', keys.SPEC .. job.id, spec)
  end
end
