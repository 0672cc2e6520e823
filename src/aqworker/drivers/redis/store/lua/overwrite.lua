-- Replaces the bodies of final entries.
-- KEYS: the jobs
-- ARGV: for each job: token, body
-- An entry keeps its first line and its expiry. A later job that has taken an id is left alone.

for index, key in ipairs(KEYS) do
  local start = redis.call('GETRANGE', key, 0, 63)
  local final, _, token = head(start)
  if final and token == ARGV[2 * index - 1] then
    local left = math.max(1, redis.call('PTTL', key))
    redis.call('PERSIST', key)  -- after a first write, even a full server lets the script go on
    redis.call('SET', key, string.match(start, '^.-\n') .. ARGV[2 * index], 'PX', whole(left))
  end
end
