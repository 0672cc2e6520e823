-- Adds the holder's entries. Returns {standing, the number of entries}.
-- ARGV: the holder, then in one string each entry's id and body
-- No id is taken twice.

local head = load_head()
local standing = standing_of(head)
if standing == HELD then
  even_if_full()
  local parts = parts_of(ARGV[5])
  for i = 1, #parts, 2 do
    if not has_entry(parts[i]) then add_entry(head, parts[i], parts[i + 1]) end
  end
  save_head(head)
end
return {standing, head.entries}
