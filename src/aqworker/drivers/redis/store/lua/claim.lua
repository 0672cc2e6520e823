-- Starts a new job under an id. Returns nothing, or the step of the job that keeps it.
-- KEYS: the job
-- ARGV: value, lifetime in ms
-- At most one unfinished job has an id, and a job with a token never starts again.

local final, step, token = head(redis.call('GETRANGE', KEYS[1], 0, 63))
local _, _, own_token = head(ARGV[1])
if step and (not final or (token ~= '' and token == own_token)) then return step end
redis.call('PERSIST', KEYS[1])  -- even if full: a worker claims too, and queues must drain
redis.call('SET', KEYS[1], ARGV[1], 'PX', ARGV[2])
