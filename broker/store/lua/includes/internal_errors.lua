-- Contains errors to one record: the error is reported, and the script goes on with the next record.
--#include basics

local MOST_ERRORS = 100

local function report_internal_error(sentence)
  redis.call('ZADD', keys.INTERNAL_ERRORS, now, sentence)
  redis.call('ZREMRANGEBYRANK', keys.INTERNAL_ERRORS, 0, -MOST_ERRORS - 1)
  redis.call('PEXPIRE', keys.INTERNAL_ERRORS, constants.ERROR_SHOWN_MS)
end

-- Returns true and the action's result, or false if it raised an error. If Redis refuses writes,
-- it refuses the report too, and so that error still reaches the caller.
local function contain(subject, action, ...)
  local ok, result = pcall(action, ...)
  if not ok then
    local message = type(result) == 'table' and result.err or tostring(result)
    report_internal_error('The store could not update ' .. subject .. ' (' .. message .. '), and passed over it.')
  end
  return ok, ok and result
end

-- Returns nil unless the text is a JSON object or list.
local function decode_table(text)
  local ok, value = pcall(cjson.decode, text)
  return ok and type(value) == 'table' and value or nil
end
