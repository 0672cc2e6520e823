-- Counts ended jobs' arguments against the budget, and returns the names of those beyond it.
-- KEYS: the names, each scored with the bytes that were counted before it
-- ARGV: budget in bytes, lifetime in ms, then for each job: name, size
-- The member '' has the total so far, and is the last in the set.

local MOST_EVICTED = 3000

local total = tonumber(redis.call('ZSCORE', KEYS[1], '')) or 0
redis.call('ZREM', KEYS[1], '')  -- even if full
for index = 3, #ARGV, 2 do
  total = total + redis.call('ZADD', KEYS[1], 'NX', whole(total), ARGV[index]) * ARGV[index + 1]
end
redis.call('ZADD', KEYS[1], whole(total), '')
keep_for(KEYS[1], ARGV[2])

local oldest = '(' .. whole(total - ARGV[1])
local evicted = redis.call('ZRANGEBYSCORE', KEYS[1], '-inf', oldest, 'LIMIT', 0, MOST_EVICTED)
if #evicted > 0 then redis.call('ZREMRANGEBYRANK', KEYS[1], 0, #evicted - 1) end
return evicted
