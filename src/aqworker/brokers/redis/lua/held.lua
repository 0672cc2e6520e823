-- Returns the ids of all entries that a consumer holds in a lane. Changes nothing.
-- KEYS: stream
-- ARGV: consumer

local ids = {}
for index, entry in ipairs(pending(KEYS[1], ARGV[1], 2147483647)) do
  ids[index] = entry[1]
end
return ids
