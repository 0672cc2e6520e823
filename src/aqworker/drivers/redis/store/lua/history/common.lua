-- An index is a sorted set in which every score is 0, so that members sort as bytes. history.py
-- says how a member is spelled.

local function keep_for(key, ms)
  if redis.call('PTTL', key) < tonumber(ms) then redis.call('PEXPIRE', key, ms) end
end

local function has_all(text, from, first, last)
  for index = first, last do
    if not string.find(text, ARGV[index], from, true) then return false end
  end
  return true
end
