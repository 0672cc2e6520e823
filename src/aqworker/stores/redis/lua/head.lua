-- A job's value is one line, "final step token", and then its record, which no script reads.

-- Returns whether a value is final, its step, its token, and where its record starts.
local function head(value)
  local final, step, token, start = string.match(value, '^(%d) (%d+) (%x*)\n()')
  return final == '1', tonumber(step), token, start
end

local function stored_head(key)
  return head(redis.call('GETRANGE', key, 0, 63))
end
