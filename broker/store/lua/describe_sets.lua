-- Reads ready sets as the leader would get them. For a set that holds no job yet, the caller gives the shape.
-- ARGV: heads per set, a list of [set] or [set, shape]. Returns the cluster, and the sets.
--#include ready_sets
local sets = {}
for i, wanted in ipairs(cjson.decode(ARGV[2])) do
  sets[i] = describe_set(wanted[1], tonumber(ARGV[1]), wanted[2])
end
return {describe_cluster(), sets}
