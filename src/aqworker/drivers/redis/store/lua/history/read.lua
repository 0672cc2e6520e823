-- Returns the values of the first entries: nil if one is missing, and '' if it is not wanted.
-- KEYS: the entries
-- ARGV: most bytes to read, then what a value must have

local room, values = tonumber(ARGV[1]), {}
for index, key in ipairs(KEYS) do
  local value = redis.call('GET', key)
  values[index] = value and (has_all(value, 1, 2, #ARGV) and value or '')
  room = room - (value and #value or 0)
  if room <= 0 then break end
end
return values
