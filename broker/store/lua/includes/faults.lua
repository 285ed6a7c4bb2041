-- Contains errors to one record: the error is reported, and the script goes on with the next record.
--#include basics

local MOST_FAULTS = 100

local function report_fault(sentence)
  redis.call('ZADD', keys.FAULTS, now, sentence)
  redis.call('ZREMRANGEBYRANK', keys.FAULTS, 0, -MOST_FAULTS - 1)
  redis.call('PEXPIRE', keys.FAULTS, constants.FAULT_SHOWN_MS)
end

-- Returns true and the action's result, or false if it raised an error. If Redis refuses writes,
-- it refuses the report too, and so that error still reaches the caller.
local function contain(subject, action, ...)
  local ok, result = pcall(action, ...)
  if not ok then
    local message = type(result) == 'table' and result.err or tostring(result)
    report_fault('The store could not update ' .. subject .. ' (' .. message .. '), and passed over it.')
  end
  return ok, ok and result
end

-- Returns nil unless the text is a JSON object or list.
local function decode_table(text)
  local ok, value = pcall(cjson.decode, text)
  return ok and type(value) == 'table' and value or nil
end
