-- Puts a waiter in a gate's line.
-- ARGV: prefix, key, number of permits, ticket, rank, payload
-- A gate that has a line is always in `due`, so no waiter is forgotten.

local key, ticket = ARGV[2], ARGV[4]
permits_of(key)
redis.call('HSET', waiters_of(ticket), ticket, key .. '\n' .. ARGV[6])
redis.call('ZADD', prefix .. 'line:' .. key, ARGV[5], ticket)
redis.call('HSET', prefix .. 'sizes', key, ARGV[3])
redis.call('ZADD', prefix .. 'due', whole(now), key)
