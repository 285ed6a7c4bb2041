-- An uploaded job keeps to the host that has its folder, as if it had been given that --host.
--#include jobs

local function pinned_host(job)
  return cjson.decode(redis.call('GET', keys.BLOB .. job.shape)).request.host
end

-- The job must be in no ready set. A nil host frees it.
local function pin(job, host)
  local shape = cjson.decode(redis.call('GET', keys.BLOB .. job.shape))
  shape.request.host = host
  local text = cjson.encode(shape)
  reshape(job, string.sub(redis.sha1hex(text), 1, 32), text)
  update_job(job, {pinned_to = host or false})
end
