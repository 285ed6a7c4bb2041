local clock = redis.call('TIME')
local now = clock[1] * 1000 + math.floor(clock[2] / 1000)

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
