-- Adds messages to a lane: all of them, or none. A delay runs on the server's clock.
-- KEYS: the stream, the delayed set or both
-- ARGV: 1 if even a full Redis must take them, then packed messages

if ARGV[1] == '1' then redis.call('PERSIST', KEYS[1]) end  -- even if full

return all_or_none(function()
  for i = 2, #ARGV do enqueue(ARGV[i]) end
end)
