--#include basics

-- The size of a kind is the largest of its latest peaks, so that it can also come down.
local PEAKS_KEPT = 20
local KIND_KEPT_S = 90 * 86400

-- Nil unless jobs of this shape are sized by `--vram auto`.
local function peaks_key(shape_text)
  if not string.find(shape_text, '"auto":true', 1, true) then return nil end
  local shape = cjson.decode(shape_text)
  return shape.request.auto and keys.PEAKS .. redis.sha1hex(shape.kind) or nil
end

-- A negative entry is a guess, made when a job ran out.
local function learned_mb(key, measured_only)
  local most = 0
  for _, peak in ipairs(key and redis.call('LRANGE', key, 0, -1) or {}) do
    most = math.max(most, measured_only and peak or math.abs(peak))
  end
  return most > 0 and most
end

local function learn(job, peak_mb)
  local key = peak_mb and peaks_key(redis.call('GET', keys.BLOB .. job.shape))
  if not key then return end
  local before, measured_before = learned_mb(key), learned_mb(key, true)
  redis.call('LPUSH', key, peak_mb)
  redis.call('LTRIM', key, 0, PEAKS_KEPT - 1)
  redis.call('EXPIRE', key, KIND_KEPT_S)
  if learned_mb(key) ~= before or learned_mb(key, true) ~= measured_before then
    redis.call('SUNIONSTORE', keys.CHANGED_SETS, keys.CHANGED_SETS, keys.READY_SETS)
  end
end
