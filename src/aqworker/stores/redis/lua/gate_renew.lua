-- Extends permits that still exist.
-- ARGV: prefix, lease in ms, then for each: key, holder

for i = 3, #ARGV, 2 do
  local permits = prefix .. 'permits:' .. ARGV[i]
  if redis.call('ZSCORE', permits, ARGV[i + 1]) then
    redis.call('PERSIST', permits)  -- needs no memory, so a full Redis allows what follows
    grant(permits, ARGV[i + 1], ARGV[2])
  end
end
