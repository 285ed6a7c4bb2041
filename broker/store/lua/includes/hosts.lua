--#include outcomes

local function is_registered(host, identity)
  return redis.call('HGET', keys.HOST .. host, 'identity') == identity
end

local function is_live(host)
  local last = redis.call('ZSCORE', keys.HEARTBEATS, host)
  local limit = tonumber(redis.call('HGET', keys.META, 'degraded_after_ms') or constants.DEFAULT_DEGRADED_AFTER_MS)
  return last and now - last < limit and redis.call('HEXISTS', keys.HOST .. host, 'left') == 0
end

local function forget_later(host)
  -- A host is remembered for at least a day, so that a short keep_for does not hide an outage.
  delay('forget', host, keep_for_or_a_day())
end

-- Removes all that the store has of a host that is offline and has no members.
local function forget(host)
  for _, uuid in ipairs(redis.call('HKEYS', keys.CAPACITY .. host)) do
    if redis.call('HGET', keys.CARDS, uuid) == host then redis.call('HDEL', keys.CARDS, uuid) end
  end
  for _, card in ipairs((decode_table(redis.call('HGET', keys.HOST .. host, 'inventory')) or {}).cards or {}) do
    redis.call('DEL', keys.CELERY .. 'gpu' .. card.index .. '@' .. host)
  end
  redis.call('DEL', keys.HOST .. host, keys.CAPACITY .. host, keys.CELERY .. 'cpu@' .. host, keys.REMOVED .. host)
  redis.call('SREM', keys.AWAITED, host)
  redis.call('ZREM', keys.DELAYS, 'forget:' .. host)
  redis.call('SREM', keys.HOSTS, host)
  redis.call('SADD', keys.CHANGED_HOSTS, host)
end

local function set_status(host, status, reason)
  if status == 'offline' then forget_later(host) else redis.call('ZREM', keys.DELAYS, 'forget:' .. host) end
  write_hash(keys.HOST .. host, {status = status, reason = reason or false})
  redis.call('SADD', keys.CHANGED_HOSTS, host)
  wake_scheduler()
end

-- Sets a card's entry in one of the host's fields that say why cards take no jobs. A nil note removes it.
local function set_card_note(host, field, uuid, note)
  local notes = cjson.decode(redis.call('HGET', keys.HOST .. host, field) or '{}')
  notes[uuid] = note
  redis.call('HSET', keys.HOST .. host, field, cjson.encode(notes))
  redis.call('SADD', keys.CHANGED_HOSTS, host)
end

-- Calls visit(job, attempt, member), if the member holds bookings on this host.
local function with_member(host, token, visit)
  contain('member ' .. token, function()
    local job, attempt, member = load_member(host, token)
    if job then visit(job, attempt, member) end
  end)
end

local function each_member(host, visit)
  for _, token in ipairs(redis.call('HKEYS', keys.MEMBERS .. host)) do
    with_member(host, token, visit)
  end
end

-- Frees the jobs that were placed on a host which is not going to claim them.
local function withdraw_unclaimed(host)
  each_member(host, function(job, attempt, member)
    if job.state == 'starting' and attempt.number == job.attempt then
      withdraw(job)
      requeue(job, {})
    elseif member.phase == 'placed' then
      -- The rest of its gang has been claimed.
      member.phase = 'ended'
      unbook(member)
      lose(job, attempt, member, 'did not start its member')
    end
  end)
end

-- Marks as away the hosts that are not offline. They keep their jobs, and get no more until they register again.
local function send_all_away(reason)
  for _, host in ipairs(redis.call('ZRANGE', keys.HEARTBEATS, 0, -1)) do
    write_hash(keys.HOST .. host, {left = 1, away = 1})
    withdraw_unclaimed(host)
    redis.call('ZREM', keys.HEARTBEATS, host)
    set_status(host, 'offline', reason)
  end
end
