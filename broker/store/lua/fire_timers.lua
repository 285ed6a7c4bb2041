-- Acts on a batch of the timers that are due. Each is named ACTION:SUBJECT.
-- ARGV: leader token.
--#include hosts
--#include endings
--#include suspects

local actions = {}

function actions.begin(id)
  enqueue(load_job(id))
end

function actions.deadline(id)
  call_off(load_job(id), 'timed_out', 'passed its deadline')
end

function actions.forgive(id)
  forgive(load_job(id))
end

-- For a host that has been offline for as long as jobs are kept.
function actions.forget(host)
  if redis.call('EXISTS', keys.MEMBERS .. host) == 1 then return forget_later(host) end
  for _, uuid in ipairs(redis.call('HKEYS', keys.CAPACITY .. host)) do
    if redis.call('HGET', keys.CARDS, uuid) == host then redis.call('HDEL', keys.CARDS, uuid) end
  end
  redis.call('DEL', keys.HOST .. host, keys.CAPACITY .. host)
  redis.call('SREM', keys.HOSTS, host)
  redis.call('SADD', keys.CHANGED_HOSTS, host)
end

if not leads(ARGV[1]) then return end
for _, timer in ipairs(redis.call('ZRANGEBYSCORE', keys.TIMERS, '-inf', now, 'LIMIT', 0, 250)) do
  redis.call('ZREM', keys.TIMERS, timer)
  local action, subject = string.match(timer, '^(%a+):(.*)$')
  actions[action](subject)
end
