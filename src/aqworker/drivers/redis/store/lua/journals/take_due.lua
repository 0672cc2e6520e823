-- Leases the jobs that are due. Returns {{key, message} for each}, and the ms until the next is.
-- ARGV: lease in ms, the most jobs
-- A job stays suspended, so it is not lost if the caller dies before publishing it.

local now = now_ms()
local page = page_of(redis.call('ZRANGEBYSCORE', due, '-inf', whole(now), 'LIMIT', 0, ARGV[2]))
if #page > 0 then even_if_full() end
for _, job in ipairs(page) do lease(job[1], now + ARGV[1]) end
local soonest = redis.call('ZRANGE', due, 0, 0, 'WITHSCORES')[2]
return {page, soonest and math.max(0, soonest - now)}
