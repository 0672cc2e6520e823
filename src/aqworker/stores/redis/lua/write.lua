-- Stores jobs' records, and pushes each to its followers.
-- KEYS: the jobs
-- ARGV: prefix of the channels, then for each job: value, lifetime in ms
-- A final record never changes, a job never goes back a step, and no job overwrites another.

for index, key in ipairs(KEYS) do
  local value = ARGV[2 * index]
  local final, step, token, start = head(value)
  local was_final, old_step, old_token = stored_head(key)
  if not old_step or (token == old_token and not was_final and (final or step >= old_step)) then
    -- A full Redis refuses a script's writes only until it has made one that needs no memory,
    -- such as this. It may turn new jobs away, but old ones must end, or no queue could drain.
    if old_step or final then redis.call('PERSIST', key) end
    redis.call('SET', key, value, 'PX', ARGV[2 * index + 1])
    -- Redis drops a subscriber that falls far behind, so a large record is left to be fetched.
    redis.call('PUBLISH', ARGV[1] .. key, #value <= 4096 and string.sub(value, start) or '')
  end
end
