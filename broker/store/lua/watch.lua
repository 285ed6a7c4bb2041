-- Makes a gate wait for a batch of jobs. A job that has expired counts as complete.
-- ARGV: the gate's id, what it needs of them as in gates.lua, ids. Those of which one must fail come in one batch.
--#include gates
local gate, need = ARGV[1], ARGV[2]

if need == '2' then redis.call('HSET', keys.GATE .. gate, 'failure', 1) end
for _, id in ipairs(cjson.decode(ARGV[3])) do
  local state = redis.call('HGET', keys.JOB .. id, 'state') or 'complete'
  if FINAL[state] then
    note_end(gate, id, need, state)
  elseif need ~= '3' or state == 'queued' or state == 'starting' then
    redis.call('SADD', keys.WATCHERS .. id .. (need == '3' and ':start' or ''), gate)
    redis.call('HSET', keys.GATE .. gate, id, need)
  end
end
break_if_nothing_can_fail(gate)
