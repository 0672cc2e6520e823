-- Renews this worker's holds, and puts the messages of lapsed holds back at the head of their lists.
-- KEYS: unacked, unacked_index
-- ARGV: the visibility timeout, seconds from now to the holds' score, then the tags to renew
-- Returns the tags that Celery's own workers have left. Only kombu knows where those belong.
-- A hold that has lapsed and been restored is not renewed.

local now, theirs = tonumber(redis.call('TIME')[1]), {}
for index = 3, #ARGV do redis.call('ZADD', KEYS[2], 'XX', now + ARGV[2], ARGV[index]) end

-- The latest first, so that the earliest ends up at the head.
for _, tag in ipairs(redis.call('ZREVRANGEBYSCORE', KEYS[2], now - ARGV[1], '-inf', 'LIMIT', 0, 200)) do
  local list = string.match(tag, '^aqworker%-%x+%-%d+ (.*)$')
  if list then
    local entry = redis.call('HGET', KEYS[1], tag)
    redis.call('ZREM', KEYS[2], tag)  -- first, since a full Redis lets a script go on writing
    if entry then redis.call('RPUSH', list, string.match(entry, '^%[(.*),"",".*"%]$')) end
    redis.call('HDEL', KEYS[1], tag)
  else
    theirs[#theirs + 1] = tag
  end
end
return theirs
