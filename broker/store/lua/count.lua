-- Adds to the counts that only grow.
-- ARGV: the amounts by name, the call's id.
--#include basics
once(function()
  for name, amount in pairs(cjson.decode(ARGV[1])) do
    redis.call('HINCRBYFLOAT', keys.TALLIES, name, amount)
  end
end)
