-- Takes a permit. Returns 1 or 0.
-- ARGV: prefix, key, number of permits, holder, ticket or '', lease in ms
-- Permits that are held or kept for a waiter never exceed their number.

local key, holder, ticket = ARGV[2], ARGV[4], ARGV[5]
local permits = permits_of(key)
local size = redis.call('HGET', prefix .. 'sizes', key)
if size and size ~= ARGV[3] then  -- the limit has been changed while tasks wait
  redis.call('HSET', prefix .. 'sizes', key, ARGV[3])
  redis.call('ZADD', prefix .. 'due', whole(now), key)
end
if not redis.call('ZSCORE', permits, holder) then  -- or this is a repeat
  if ticket ~= '' then
    leave_line(key, ticket)
    redis.call('ZREM', permits, ticket)
  elseif redis.call('EXISTS', prefix .. 'line:' .. key) == 1 then
    return 0
  end
  if redis.call('ZCARD', permits) >= tonumber(ARGV[3]) then return 0 end
end
grant(permits, holder, ARGV[6])
return 1
