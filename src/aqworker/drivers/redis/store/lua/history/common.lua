-- An index is a sorted set in which every score is 0, so that members sort as bytes. history.py
-- says how a member is spelled.

local function keep_for(key, ms)
  if redis.call('PTTL', key) < tonumber(ms) then redis.call('PEXPIRE', key, ms) end
end

-- Takes members with the byte 0xFF between them. Returns them as ZADD takes them, and as ZREM does.
local function split(packed)
  local scored, members, count = {}, {}, 0
  for member in string.gmatch(packed, '[^\255]+') do
    count = count + 1
    scored[2 * count - 1], scored[2 * count], members[count] = '0', member, member
  end
  return scored, members
end

-- A full Redis lists none. It refuses their records too, and that is the error which counts.
local function list_new(key, ms, packed)
  local scored = split(packed)
  if type(redis.pcall('ZADD', key, unpack(scored))) == 'number' then keep_for(key, ms) end
end

local function has_all(text, from, first, last)
  for index = first, last do
    if not string.find(text, ARGV[index], from, true) then return false end
  end
  return true
end
