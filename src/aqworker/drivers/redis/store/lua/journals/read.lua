-- Returns a page of the journal's entries, or of the stream's items.
-- ARGV: 'entries' or 'items', the first position
-- A list that might overfill a page is read one line at a time, so that little is read in vain.

local function entries(first, count)
  local fields = {}
  for index = 1, count do fields[index] = whole(first + index - 1) end
  return redis.call('HMGET', journal, unpack(fields))
end

local function items(first, count)
  local found = redis.call('XRANGE', stream, whole(first), '+', 'COUNT', count)
  for index, item in ipairs(found) do found[index] = item[2][2] end
  return found
end

local head, start = load_head(), tonumber(ARGV[2])
local read, length, all_bytes = entries, head.entries, head.entry_bytes
if ARGV[1] == 'items' then read, length, all_bytes = items, head.items, head.item_bytes end

local count = math.min(1000, length - start)
if count > 0 and all_bytes <= PAGE_BYTES then return read(start, count) end
local page, bytes = {}, 0
for index = 1, count do
  page[index] = read(start + index - 1, 1)[1]
  bytes = bytes + #page[index]
  if bytes >= PAGE_BYTES then break end
end
return page
