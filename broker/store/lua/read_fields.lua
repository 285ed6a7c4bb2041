-- Reads a few fields of many jobs, which is several times faster than a command for each job.
-- ARGV: ids, then the names of the fields. Returns the values of each job in turn, with nil for any that is missing.
local values, count = {}, #ARGV - 1
for i, id in ipairs(cjson.decode(ARGV[1])) do
  -- A damaged record gives an error, which has no values.
  local row = redis.pcall('HMGET', keys.JOB .. string.format('%d', id), unpack(ARGV, 2))
  for j = 1, count do
    values[(i - 1) * count + j] = row[j] or false
  end
end
return values
