-- Keeps the job's next message, and leaves the journal with no holder. Returns the standing.
-- ARGV: the holder, the journal's key, entries seen, the message, delay in ms, lifetime after it
-- No job is suspended with an entry that it has not seen, so no post is missed.

local key, message = ARGV[5], ARGV[7]
local head = load_head()
local standing = standing_of(head)
if standing ~= HELD then return standing end
if head.entries > tonumber(ARGV[6]) then return BEHIND end

even_if_full()
local wakes = now_ms() + ARGV[8]
local queue, members = listing(key, message)
redis.call('HSET', messages, key, message)
redis.call('ZADD', due, whole(wakes), key)
for _, member in ipairs(members) do redis.call('ZADD', labels, 0, member) end
redis.call('HINCRBY', queues, queue, 1)
head.turn, head.crashes, head.run = head.turn + 1, 0, ''
save_head(head, wakes + ARGV[9])
return HELD
