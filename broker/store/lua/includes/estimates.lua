-- Learns how much VRAM each kind of job needs, how long it runs, and how busy it keeps a card.
--#include basics

-- The size of a kind is the largest of its latest peaks, so that it can also come down.
local PEAKS_KEPT = 20
local KIND_KEPT_MS = 90 * 86400000

-- Returns the digest of the shape's kind, and whether it is sized by `--vram auto`.
local function kind_of(shape_text)
  local shape = cjson.decode(shape_text)
  return redis.sha1hex(shape.kind), shape.request.auto
end

local function tell_leader(kind)
  redis.call('SADD', keys.CHANGED_KINDS, kind)
end

-- Returns the kind's size, or false. A negative peak is a guess that was made when a job ran out of memory.
local function learned_mb(kind, measured_only)
  local most = 0
  for _, peak in ipairs(redis.call('LRANGE', keys.PEAKS .. kind, 0, -1)) do
    most = math.max(most, measured_only and peak or math.abs(peak))
  end
  return most > 0 and most
end

local function learn_peak(job, peak_mb)
  if not peak_mb then return end
  local kind, auto = kind_of(redis.call('GET', keys.BLOB .. job.shape))
  if not auto then return end
  local before, measured_before = learned_mb(kind), learned_mb(kind, true)
  redis.call('LPUSH', keys.PEAKS .. kind, peak_mb)
  redis.call('LTRIM', keys.PEAKS .. kind, 0, PEAKS_KEPT - 1)
  expire_after(keys.PEAKS .. kind, KIND_KEPT_MS)
  if learned_mb(kind) ~= before or learned_mb(kind, true) ~= measured_before then tell_leader(kind) end
end

-- Keeps a moving mean. Returns true if that has moved far from what the leader last read.
local function add_run_time(key, ms)
  local mean, told = unpack(redis.call('HMGET', key, 'mean_ms', 'told_ms'))
  mean = math.ceil((mean or ms) * (1 - constants.RUN_TIME_WEIGHT) + ms * constants.RUN_TIME_WEIGHT)
  local news = not told or math.abs(mean - told) > 500 + told / 10
  write_hash(key, {mean_ms = mean, told_ms = news and mean or told})
  expire_after(key, KIND_KEPT_MS)
  return news
end

-- Keeps a moving mean of how many times their limits an owner's jobs need.
local function learn_limit_ratio(job, ms)
  local request = cjson.decode(redis.call('GET', keys.BLOB .. job.shape)).request
  local limit_s = job.first_time_s or request.time_s
  if not limit_s or request.requeues or job.once then return end
  local before = redis.call('HGET', keys.LIMIT_RATIOS, job.owner) or 1
  redis.call('HSET', keys.LIMIT_RATIOS, job.owner, before + constants.RUN_TIME_WEIGHT * (ms / 1000 / limit_s - before))
end

local function learn_run_time(job, ms)
  add_run_time(keys.RUN_TIME .. 'all', ms)
  local kind = kind_of(redis.call('GET', keys.BLOB .. job.shape))
  if add_run_time(keys.RUN_TIME .. kind, ms) then tell_leader(kind) end
  learn_limit_ratio(job, ms)
end

-- A kind has the latest figure that was measured for one of its jobs. A job that ended before it could be measured is
-- light, or was only a quick try, so it lowers the figure by a part.
local function learn_busy(job, percent)
  local kind = kind_of(redis.call('GET', keys.BLOB .. job.shape))
  local before = tonumber(redis.call('HGET', keys.RUN_TIME .. kind, 'busy_percent'))
  percent = percent or math.floor((before or 100) * (1 - constants.RUN_TIME_WEIGHT))
  if percent == before then return end
  redis.call('HSET', keys.RUN_TIME .. kind, 'busy_percent', percent)
  expire_after(keys.RUN_TIME .. kind, KIND_KEPT_MS)
  tell_leader(kind)
end

-- A saturated card hides how busy its jobs are. If one took far longer than usual there, its kind may have become
-- busier, and is measured anew.
local function doubt_busy(job, ms)
  local kind = kind_of(redis.call('GET', keys.BLOB .. job.shape))
  if ms > constants.DOUBTED_SLOWDOWN * (redis.call('HGET', keys.RUN_TIME .. kind, 'mean_ms') or 0) then
    redis.call('HDEL', keys.RUN_TIME .. kind, 'busy_percent')
    tell_leader(kind)
  end
end
