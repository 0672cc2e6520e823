-- Lists jobs that have succeeded.
-- KEYS: the two halves of the index of successes, the number of the half that is being filled, the
--       indexes of unfinished jobs
-- ARGV: how many successes fill a half, lifetime in ms, 1 if they have only just ended, and the
--       packed members. The member of a job that ended earlier begins with the time of its end.
-- When one half is full, the other is emptied and filled in its turn. So the successes that ended
-- last are always listed, and no job pays for unlisting another.

local scored, members = split(ARGV[4])
redis.call('ZREM', KEYS[4], unpack(members))  -- even if full
for index = 5, #KEYS do
  if redis.call('EXISTS', KEYS[index]) == 1 then
    redis.call('ZREM', KEYS[index], unpack(members))
  end
end

local room, filling = tonumber(ARGV[1]), tonumber(redis.call('GET', KEYS[3])) or 1
if room == 0 then return redis.call('UNLINK', KEYS[1], KEYS[2], KEYS[3]) end

local function add_to(half)
  local added = redis.call('ZADD', KEYS[half], unpack(scored))
  keep_for(KEYS[half], ARGV[2])
  return added, redis.call('ZCARD', KEYS[half])
end

if ARGV[3] == '0' then
  local added, size = add_to(3 - filling)
  local surplus = math.min(added, size - room)
  if surplus > 0 then redis.call('ZREMRANGEBYRANK', KEYS[3 - filling], 0, surplus - 1) end
  return
end

local _, size = add_to(filling)
if size >= room then
  redis.call('UNLINK', KEYS[3 - filling])
  redis.call('SET', KEYS[3], 3 - filling)
end
keep_for(KEYS[3], ARGV[2])
