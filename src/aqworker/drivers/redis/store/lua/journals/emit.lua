-- Adds the holder's items to the stream, and tells the followers. Returns the standing.
-- ARGV: the holder, the channel, the stream's length before these items, the items in one string
-- The item at position N has the id N-1.

local head = load_head()
local standing = standing_of(head)
if standing == HELD and head.items <= tonumber(ARGV[6]) then
  even_if_full()
  local is_new = head.items == 0
  for _, item in ipairs(parts_of(ARGV[7])) do
    redis.call('XADD', stream, whole(head.items) .. '-1', '', item)
    head.items, head.item_bytes = head.items + 1, head.item_bytes + #item
  end
  save_head(head, is_new and head.expires)
  redis.pcall('PUBLISH', ARGV[5], '')  -- if forbidden, followers look again later
end
return standing
