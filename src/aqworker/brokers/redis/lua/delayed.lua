-- Returns a lane's earliest delayed messages, as {due in ms, message}. Changes nothing.
-- KEYS: delayed set
-- ARGV: limit

local found, bytes = {}, 0
while #found < tonumber(ARGV[1]) and bytes < 8 * MAX_BYTES do
  local member, due = unpack(redis.call('ZRANGE', KEYS[1], #found, #found, 'WITHSCORES'))
  if not member then break end
  found[#found + 1] = {tonumber(due), string.sub(member, PREFIX + 1)}
  bytes = bytes + #member
end
return found
