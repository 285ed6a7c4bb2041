-- Checks commands against the user's ACL. Redis before version 7 cannot check, and so denies none.
-- ARGV: a list of commands. Each is a name, or a list of a name and its arguments. Returns those that are denied.
local function is_allowed(words, may_pad)
  -- Redis wants a valid number of arguments, so made-up keys are added until it has one.
  for _ = 1, may_pad and 7 or 1 do
    local valid, allowed = pcall(redis.acl_check_cmd, unpack(words))
    if valid then return allowed end
    words[#words + 1] = keys.META
  end
  return true
end

local denied = {}
for _, command in ipairs(cjson.decode(ARGV[1])) do
  if type(command) == 'table' then
    if not is_allowed(command) then denied[#denied + 1] = table.concat(command, ' ', 1, math.min(2, #command)) end
  elseif not is_allowed({command, keys.META}, true) then
    denied[#denied + 1] = command
  end
end
return denied
