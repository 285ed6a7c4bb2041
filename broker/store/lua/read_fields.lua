-- Reads a few fields of many jobs, which is several times faster than a command for each job.
-- ARGV: ids, then the names of the fields. Returns the values of each job in turn, with nil for any that is missing.
local values, size, names = {}, 0, {unpack(ARGV, 2)}
for id in string.gmatch(ARGV[1], '%d+') do
  -- A damaged record gives an error, which has no values.
  local row = redis.pcall('HMGET', keys.JOB .. id, unpack(names))
  for i = 1, #names do
    values[size + i] = row[i] or false
  end
  size = size + #names
end
return values
