-- Keeps a reminder among the suspended messages, in place of any under its key.
-- ARGV: the key, the message, delay in ms
-- A full Redis refuses a new reminder. It replaces one, since the first write then frees memory.

local key, message = ARGV[1], ARGV[2]
local earlier = redis.call('HGET', messages, key)
if earlier then drop_message(key, earlier) end
redis.call('HSET', messages, key, message)
redis.call('ZADD', due, whole(now_ms() + ARGV[3]), key)
redis.call('HINCRBY', queues, (listing(key, message)), 1)
