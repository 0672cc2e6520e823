-- Moves jobs between indexes.
-- KEYS: the indexes that they leave, then those that they enter
-- ARGV: how many they leave, lifetime in ms, then the members

local leaves, scored = tonumber(ARGV[1]), {}
for index = 3, #ARGV do
  scored[2 * index - 5], scored[2 * index - 4] = '0', ARGV[index]
end
redis.call('ZREM', KEYS[1], '')  -- even if full
for index, key in ipairs(KEYS) do
  if index <= leaves then
    redis.call('ZREM', key, unpack(ARGV, 3))
  else
    redis.call('ZADD', key, unpack(scored))
    keep_for(key, ARGV[2])
  end
end
