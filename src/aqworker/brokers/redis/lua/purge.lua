-- Removes waiting and delayed messages from a lane, and returns the fields of each.
-- KEYS: stream, delayed set
-- ARGV: limit
-- Leaves whatever a worker holds.

local stream, limit = KEYS[1], tonumber(ARGV[1])
local ids, removed = {}, {}

read_new(stream, RETURNED, limit)
for index, waiting in ipairs(pending(stream, RETURNED, limit)) do
  ids[index] = waiting[1]
  local entry = redis.call('XRANGE', stream, waiting[1], waiting[1])[1]
  if entry then removed[#removed + 1] = entry[2] end
end
remove(stream, ids)

if #removed < limit then
  local popped = redis.call('ZPOPMIN', KEYS[2], limit - #removed)
  for i = 1, #popped, 2 do
    removed[#removed + 1] = {'m', string.sub(popped[i], PREFIX + 1)}
  end
end
return removed
