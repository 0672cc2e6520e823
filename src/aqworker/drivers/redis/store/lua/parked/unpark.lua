-- Removes parked jobs. A gate stays in `due` for as long as it has a line.
-- KEYS: due, sizes, then for each job: its gate's line, its queue's waiters
-- ARGV: for each job: gate, ticket

for i = 1, #ARGV, 2 do
  local gate, ticket, line = ARGV[i], ARGV[i + 1], KEYS[i + 2]
  redis.call('HDEL', KEYS[i + 3], ticket)
  redis.call('ZREM', line, ticket)
  if redis.call('EXISTS', line) == 0 then
    redis.call('ZREM', KEYS[1], gate)
    redis.call('HDEL', KEYS[2], gate)
  end
end
