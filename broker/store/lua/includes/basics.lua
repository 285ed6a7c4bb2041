local clock = redis.call('TIME')
local now = clock[1] * 1000 + math.floor(clock[2] / 1000)

-- Returns the ms for which the queue has had a leader. `now` is the time of day, which may step, so whatever must last
-- for a while is measured with this. The leader advances it with its lease, and a longer gap counts as one lease.
local known_uptime
local function uptime()
  if not known_uptime then
    local ms, at = unpack(redis.call('HMGET', keys.META, 'uptime_ms', 'uptime_at'))
    known_uptime = (ms or 0) + math.min(math.max(now - (at or now), 0), constants.LEASE_MS)
  end
  return known_uptime
end

-- Has the leader remove a key after so much uptime. Redis's own EXPIRE goes by the time of day.
local function expire_after(key, ms)
  redis.call('ZADD', keys.EXPIRING, uptime() + ms, key)
end

local function keep_for_or_a_day()
  return math.max(redis.call('HGET', keys.META, 'keep_ms') or 0, 86400000)
end

local function read_hash(key)
  local flat, hash = redis.call('HGETALL', key), {}
  for i = 1, #flat, 2 do
    hash[flat[i]] = flat[i + 1]
  end
  return hash
end

-- Sets the fields of a hash, and removes those whose value is false.
local function write_hash(key, fields)
  local set, unset = {}, {}
  for name, value in pairs(fields) do
    if value then
      set[#set + 1], set[#set + 2] = name, value
    else
      unset[#unset + 1] = name
    end
  end
  if #set > 0 then redis.call('HSET', key, unpack(set)) end
  if #unset > 0 then redis.call('HDEL', key, unpack(unset)) end
end

local woken = false
local function wake_scheduler()
  if not woken and redis.call('LLEN', keys.WAKE) == 0 then
    redis.call('LPUSH', keys.WAKE, 1)
  end
  woken = true
end

local function leads(token)
  return redis.call('GET', keys.LEASE) == token
end

-- Sets a timer that is due after so much uptime. See fire_timers.lua.
local function delay(action, subject, ms)
  redis.call('ZADD', keys.DELAYS, uptime() + ms, action .. ':' .. subject)
end

-- Calls the action, unless this is a repeat of a call whose reply was lost. Returns the first call's answer. The last
-- of ARGV tells one call from another: see Connection.script_once.
local function once(action)
  local key = keys.ANSWER .. ARGV[#ARGV]
  local kept = redis.call('GET', key)
  if kept then return cjson.decode(kept)[1] end
  local answer = action() or false
  redis.call('SET', key, cjson.encode({answer}))
  expire_after(key, 60000)
  return answer
end
