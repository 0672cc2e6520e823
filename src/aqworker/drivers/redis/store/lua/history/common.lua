-- An index is a sorted set in which every score is 0, so that members sort as bytes. history.py
-- says how a member is spelled.

local function keep_for(key, ms)
  if redis.call('PTTL', key) < tonumber(ms) then redis.call('PEXPIRE', key, ms) end
end

-- `members` has the byte 0xFF between them. A full Redis lists none. It refuses their records too,
-- and that is the error which counts.
local function list_new(key, ms, members)
  local scored, count = {}, 0
  for member in string.gmatch(members, '[^\255]+') do
    count = count + 2
    scored[count - 1], scored[count] = '0', member
  end
  if type(redis.pcall('ZADD', key, unpack(scored))) == 'number' then keep_for(key, ms) end
end

local function has_all(text, from, first, last)
  for index = first, last do
    if not string.find(text, ARGV[index], from, true) then return false end
  end
  return true
end
