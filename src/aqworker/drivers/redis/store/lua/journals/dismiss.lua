-- Drops suspended messages. The first write frees memory, so it works even if Redis is full.
-- ARGV: for each: the journal's key, how its message begins (with the job and the turn)
-- A message of another job or turn stays.

for i = 1, #ARGV, 2 do
  local message = redis.call('HGET', messages, ARGV[i])
  if message and string.sub(message, 1, #ARGV[i + 1]) == ARGV[i + 1] then
    drop_message(ARGV[i], message)
  end
end
