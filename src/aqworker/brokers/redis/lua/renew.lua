-- Renews a worker's lease on a lane, and frees the messages of workers whose leases have run out.
-- KEYS: stream, leases (a hash of consumer -> "renewed steady-since expires", in server ms)
-- ARGV: consumer, duration in ms, steady time in ms
-- Returns 1 if the worker had no lease.
-- Nobody is judged by a worker that has only just come into contact itself: see leases.py.

local stream, leases, me = KEYS[1], KEYS[2], ARGV[1]
local duration, steady = tonumber(ARGV[2]), tonumber(ARGV[3])
local now = now_ms()
even_if_full(stream)

local function lease_of(consumer)
  local renewed, since, expires = string.match(
    redis.call('HGET', leases, consumer) or '', '(%d+) (%d+) (%d+)')
  return tonumber(renewed), tonumber(since), tonumber(expires)
end

local renewed, since = lease_of(me)
if not renewed or now - renewed > steady then since = now end
redis.call('HSET', leases, me, whole(now) .. ' ' .. whole(since) .. ' ' .. whole(now + duration))
redis.call('PEXPIRE', leases, whole(duration + 86400000))

if now - since >= steady then
  local others = redis.call('HKEYS', leases)
  for _, info in ipairs(of_group('XINFO', 'CONSUMERS', stream, GROUP)) do
    others[#others + 1] = info[2]
  end
  for _, consumer in ipairs(others) do
    local _, _, expires = lease_of(consumer)
    if consumer ~= RETURNED and (expires or 0) < now then
      dismiss(stream, consumer, 0)
      redis.call('HDEL', leases, consumer)
    end
  end
end
return renewed and 0 or 1
