-- Returns a page of a lane's delayed set, as {due in ms, member}. Changes nothing.
-- KEYS: delayed set
-- ARGV: 1 to go back through those that are due, or 0 to go forward through the rest; the time and
--       the prefix at which to start; the most members; the size at which to stop

local key, goes_back, time, prefix = KEYS[1], ARGV[1] == '1', ARGV[2], ARGV[3]

-- Thousands can be due in one millisecond, so the start among them is found by bisection.
local low, high = redis.call('ZCOUNT', key, '-inf', '(' .. time), redis.call('ZCOUNT', key, '-inf', time)
while low < high do
  local middle = math.floor((low + high) / 2)
  local its = string.sub(redis.call('ZRANGE', key, middle, middle)[1], 1, PREFIX)
  if its < prefix or (goes_back and its == prefix) then low = middle + 1 else high = middle end
end

local due = redis.call('ZCOUNT', key, '-inf', whole(now_ms()))
local rank = goes_back and math.min(low, due) - 1 or math.max(low, due)
local found, bytes = {}, 0
while rank >= 0 and #found < tonumber(ARGV[4]) and bytes < tonumber(ARGV[5]) do
  local member, score = unpack(redis.call('ZRANGE', key, rank, rank, 'WITHSCORES'))
  if not member then break end
  found[#found + 1] = {tonumber(score), member}
  rank, bytes = rank + (goes_back and -1 or 1), bytes + #member - PREFIX
end
return found
