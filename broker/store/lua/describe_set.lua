-- Reads the ready set that a queued job waits in, as the leader would get it.
-- ARGV: job id. Returns nil unless the job is queued.
--#include ready_sets
local job = load_job(ARGV[1])
return job and job.state == 'queued' and describe_set(ready_set_of(job), job.shape, 1) or false
