-- Shuts a gate, unless it is shut for longer already.
-- ARGV: the channels' prefix, the gate, for how long

local member, time = '!' .. ARGV[2], now + ARGV[3]
if time > (tonumber(redis.call('ZSCORE', paces, member)) or 0) then set_paces({whole(time), member}) end
