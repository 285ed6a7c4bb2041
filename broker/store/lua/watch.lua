-- Makes a gate wait for a batch of jobs. A job that has expired counts as complete.
-- ARGV: the gate's token, 1 if they must complete or 0 if they need only end, ids.
--#include gates
local gate, strict = ARGV[1], ARGV[2]

for _, id in ipairs(cjson.decode(ARGV[3])) do
  local state = redis.call('HGET', keys.JOB .. id, 'state') or 'complete'
  if not FINAL[state] then
    redis.call('SADD', keys.WATCHERS .. id, gate)
    redis.call('HSET', keys.GATE .. gate, id, strict)
  elseif strict == '1' and state ~= 'complete' then
    break_gate(gate, id, state)
  end
end
