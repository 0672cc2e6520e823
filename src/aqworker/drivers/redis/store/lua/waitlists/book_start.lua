-- Books a gate's next start, and returns the time until then, or nil if the gate is shut.
-- ARGV: the channels' prefix, the gate, its interval, the horizon

local gate, interval = ARGV[2], tonumber(ARGV[3])
local found = redis.call('ZMSCORE', paces, gate, '!' .. gate)
if (tonumber(found[2]) or 0) > now then return nil end
if interval == 0 then return 0 end
local start = math.max(now, tonumber(found[1]) or 0)
local scores = {whole(start + interval), gate}
if start > now + ARGV[4] then scores[3], scores[4] = scores[1], '!' .. gate end
set_paces(scores)
return start - now
