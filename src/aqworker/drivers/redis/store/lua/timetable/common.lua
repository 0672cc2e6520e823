-- Shared by the scripts of the saved schedules.
-- KEYS, in each: the due times, the bodies, the heads, the ids of the changes that were applied
-- A name is in all of the first three, or in none.

local due, bodies, heads, applied = unpack(KEYS)

-- Returns a schedule's fingerprint, `next` and `last` as text, or nothing if it is not saved.
local function load_head(name)
  return string.match(redis.call('HGET', heads, name) or '', '^(%x+) (%d+) (%d+)$')
end

local function forget(name)
  redis.call('HDEL', heads, name)
  redis.call('HDEL', bodies, name)
  return redis.call('ZREM', due, name)
end

local function save_head(name, fingerprint, next_tick, due_at, last)
  redis.call('HSET', heads, name, fingerprint .. ' ' .. next_tick .. ' ' .. last)
  redis.call('ZADD', due, due_at, name)
end
