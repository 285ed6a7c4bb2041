--#include internal_errors

-- Returns what a member books, under the same keys as hosts.amounts() in Python. Zero amounts are left out.
local function amounts(member)
  local wanted = {jobs = 1}
  for what, amount in pairs({millicores = member.millicores, mem_mb = member.mem_mb + (member.unified_mb or 0)}) do
    if amount > 0 then wanted[what] = amount end
  end
  for _, booking in ipairs(member.bookings) do
    wanted[booking.uuid] = booking.vram_mb
  end
  wanted.exclusive = member.exclusive and 1 or nil
  if member.booked_port then wanted['port:' .. member.booked_port] = 1 end
  return wanted
end

local function has_capacity(members)
  local wanted = {}
  for _, member in ipairs(members) do
    if redis.call('HEXISTS', keys.BOOKED .. member.host, member.exclusive and 'jobs' or 'exclusive') == 1 then
      return false
    end
    for what, amount in pairs(amounts(member)) do
      local key = member.host .. '\n' .. what
      wanted[key] = (wanted[key] or redis.call('HGET', keys.BOOKED .. member.host, what) or 0) + amount
      local is_single = what == 'exclusive' or string.find(what, '^port:')
      local capacity = is_single and 1 or redis.call('HGET', keys.CAPACITY .. member.host, what)
      if wanted[key] > tonumber(capacity or 0) then return false end
    end
  end
  return true
end

local function add_to_booked(member, sign)
  local key = keys.BOOKED .. member.host
  for what, amount in pairs(amounts(member)) do
    if redis.call('HINCRBY', key, what, sign * amount) == 0 then
      redis.call('HDEL', key, what)
    end
  end
  redis.call('SADD', keys.CHANGED_HOSTS, member.host)
end

-- Books a member on its host. `placement` gives the job's time limit and estimated run time.
local function book(job, member, placement)
  add_to_booked(member, 1)
  local assignment = {
    job = job.id, queue = member.queue, bookings = member.bookings, stall_s = job.stall_s,
    enforce = job.enforce or redis.call('HGET', keys.META, 'enforce') == '1' or nil,
    millicores = member.millicores, mem_mb = member.mem_mb, unified_mb = member.unified_mb,
    booked_port = member.booked_port, exclusive = member.exclusive,
    owner = job.owner, priority = job.priority, preemptible = job.preemptible, pool = job.pool,
    since = now, time_s = placement.time_s, estimate_s = placement.estimate_s,
    is_quick = placement.is_quick or nil, turn = placement.turn, resumable = job.resumable,
    runs_to_limit = job.requeues or job.once, deadline = job.deadline,
    usual_s = placement.usual_s, busy_percent = placement.busy_percent,
    preemptions = job.preemptions, notice_s = job.signal and string.match(job.signal, '@(.+)s'),
  }
  redis.call('HSET', keys.MEMBERS .. member.host, member.token, cjson.encode(assignment))
end

local function amend_assignment(member, field, value)
  local assignment = decode_table(redis.call('HGET', keys.MEMBERS .. member.host, member.token))
  if not assignment then return end
  assignment[field] = value
  redis.call('HSET', keys.MEMBERS .. member.host, member.token, cjson.encode(assignment))
  redis.call('SADD', keys.CHANGED_HOSTS, member.host)
end

local function unbook(member)
  add_to_booked(member, -1)
  redis.call('HDEL', keys.MEMBERS .. member.host, member.token)
  if redis.call('EXISTS', keys.MEMBERS .. member.host) == 0 then
    -- This also frees what a damaged record had booked.
    redis.call('DEL', keys.BOOKED .. member.host)
  elseif member.port then
    redis.call('HDEL', keys.BOOKED .. member.host, 'port:' .. member.port)
  end
  wake_scheduler()
end
