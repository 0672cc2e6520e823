-- Reads on in the index of failures. Returns the last member that it looked at, or '' if there are
-- no more, and then the members that match. All are without their search texts.
-- KEYS: the index
-- ARGV: upper bound, lower bound, most matches, most bytes to read, then what a text must have

local PAGE, MOST_PAGES = 100, 30
local upper, most, room, found = ARGV[1], tonumber(ARGV[3]), tonumber(ARGV[4]), {''}

for _ = 1, MOST_PAGES do
  local page = redis.call('ZRANGE', KEYS[1], upper, ARGV[2], 'BYLEX', 'REV', 'LIMIT', 0, PAGE)
  for index, member in ipairs(page) do
    local cut = string.find(member, '\255', 1, true)
    if cut == #member or has_all(member, cut, 5, #ARGV) then
      found[#found + 1] = string.sub(member, 1, cut - 1)
    end
    room = room - #member
    if index == PAGE then found[1] = string.sub(member, 1, cut - 1) end
  end
  if #page < PAGE then
    found[1] = ''
    break
  end
  if #found > most or room <= 0 then break end
  upper = '(' .. found[1]
end
return found
