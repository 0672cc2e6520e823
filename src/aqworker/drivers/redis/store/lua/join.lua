-- Adds a member's result to a join. Returns {1 if this member closed it, the count, the bytes, the
-- ms that it has left}.
-- KEYS: the join (a hash of "=member" -> result, with count, bytes and closer)
-- ARGV: member, result, members expected, most bytes to keep, lifetime in ms, the same once closed
-- A member counts once, and only the one that completed the count is ever the closer.

local join, member = KEYS[1], ARGV[1]
local is_new = redis.call('HEXISTS', join, '=' .. member) == 0  -- fails first on another type
local left = redis.call('PTTL', join)
redis.call('PERSIST', join)  -- even if full
if is_new then
  local bytes = redis.call('HINCRBY', join, 'bytes', #ARGV[2])
  redis.call('HSET', join, '=' .. member, bytes <= tonumber(ARGV[4]) and ARGV[2] or '')
  if redis.call('HINCRBY', join, 'count', 1) == tonumber(ARGV[3]) then
    redis.call('HSET', join, 'closer', member)
  end
end
local closer, count, bytes = unpack(redis.call('HMGET', join, 'closer', 'count', 'bytes'))
local open_ttl = tonumber(ARGV[5])
local lifetime = closer and tonumber(ARGV[6]) or open_ttl
if lifetime >= open_ttl then lifetime = math.max(lifetime, left) end  -- it may have been prolonged
redis.call('PEXPIRE', join, whole(lifetime))
return {closer == member and 1 or 0, tonumber(count), tonumber(bytes), lifetime}
