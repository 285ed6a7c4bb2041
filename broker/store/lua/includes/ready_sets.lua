-- Reads the planner's input. store/cluster_state.py parses it.
--#include ready
--#include estimates

local function waiting_since(id)
  -- A damaged job must reach the planner too, since it is set aside when it is placed.
  local times = redis.pcall('HMGET', keys.JOB .. id, 'waiting_since', 'submitted_at')
  return tonumber(times[1]) or tonumber(times[2]) or now
end

-- Returns id, size, the first jobs with the start of their wait, shape, learned size, run time and busy figure, and
-- the parts of its name. A set whose shape cannot be read has only the first two.
local function describe_set(set, most_heads, shape)
  local part = parts_of(set)
  shape = shape or redis.call('GET', keys.BLOB .. (part.shape or ''))
  local readable, kind, auto = pcall(kind_of, shape)
  if not readable then return {set, redis.call('ZCARD', keys.READY .. set)} end
  local heads, ids = {}, redis.call('ZRANGE', keys.READY .. set, 0, most_heads - 1)
  -- If the first and last heads were submitted together, so were those between, and their times need no reading.
  local first = ids[1] and waiting_since(ids[1])
  local alike = #ids < 2
    or waiting_since(ids[#ids]) == first and redis.call('SISMEMBER', keys.UNEVEN_SETS, set) == 0
  for i, id in ipairs(ids) do
    heads[i] = {id, alike and first or waiting_since(id)}
  end
  return {
    set, redis.call('ZCARD', keys.READY .. set), heads, shape, auto and learned_mb(kind, part.grown_mb ~= ''),
    redis.call('HMGET', keys.RUN_TIME .. kind, 'mean_ms', 'busy_percent'),
    {part.priority, part.grown_mb, part.least_mb, part.deadline, part.avoid, part.unreachable_on, part.ran_ms},
  }
end

-- Returns the time, the usual run time, each owner's recent starts, the reservations and the limit ratios.
local function describe_cluster()
  return {
    now, redis.call('HGET', keys.RUN_TIME .. 'all', 'mean_ms'), redis.call('HGETALL', keys.STARTS),
    redis.call('HGET', keys.META, 'reservations'), redis.call('HGETALL', keys.LIMIT_RATIOS),
  }
end
