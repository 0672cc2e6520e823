-- Returns a page of unexpired dead letters, newest first, as {id, fields}. Changes nothing.
-- KEYS: dead letters (a stream in which each id is the time of expiry)
-- ARGV: last id, limit
-- A letter's size is known only once it is read, so they are read one at a time.

local from, limit, now = ARGV[1], tonumber(ARGV[2]), whole(now_ms())
local page, bytes = {}, 0
while #page < limit and bytes < MAX_BYTES do
  local entry = redis.call('XREVRANGE', KEYS[1], from, now, 'COUNT', 1)[1]
  if not entry then break end
  for _, field in ipairs(entry[2]) do bytes = bytes + #field end
  page[#page + 1] = entry
  from = '(' .. entry[1]
end
return page
