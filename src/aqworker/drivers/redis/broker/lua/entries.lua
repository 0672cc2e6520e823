-- Returns a page of a lane's stream, newest first, as {id, fields, 1 if a worker holds it}.
-- Changes nothing.
-- KEYS: stream
-- ARGV: the id at which to start, the most entries, the size at which to stop

local stream, start, most, max_bytes = KEYS[1], ARGV[1], tonumber(ARGV[2]), tonumber(ARGV[3])
local found, bytes, step = {}, 0, 1
while #found < most and bytes < max_bytes do  -- in short steps, since any entry may be large
  local more = redis.call('XREVRANGE', stream, start, '-', 'COUNT', math.min(step, most - #found))
  if #more == 0 then break end
  for _, entry in ipairs(more) do
    found[#found + 1], start, bytes = entry, '(' .. entry[1], bytes + #entry[2][2]
  end
  step = math.min(8, 2 * step)
end
if #found == 0 then return found end

local held = {}
for _, each in ipairs(of_group('XPENDING', stream, GROUP, found[#found][1], found[1][1], #found)) do
  held[each[1]] = each[2] ~= RETURNED
end
for _, entry in ipairs(found) do entry[3] = held[entry[1]] and 1 or 0 end
return found
