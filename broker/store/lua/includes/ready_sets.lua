--#include ready
--#include learning

-- Returns id, size, first job ids, shape, and the size learned for its kind.
local function describe_set(set, shape_digest, heads)
  local shape = redis.call('GET', keys.BLOB .. shape_digest)
  local grown = string.match(set, '^%d:%x+:%d')
  return {
    set,
    redis.call('ZCARD', keys.READY .. set),
    redis.call('ZRANGE', keys.READY .. set, 0, heads - 1),
    shape,
    shape and learned_mb(peaks_key(shape), grown),
  }
end
