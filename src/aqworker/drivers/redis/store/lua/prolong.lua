-- Lengthens the lives of records, or of joins.
-- KEYS: the jobs, or the joins
-- ARGV: least lifetime in ms, 1 if they are joins
-- A missing record stays missing. A missing join is made, so that its members find its lifetime.

for _, key in ipairs(KEYS) do
  if redis.call('PTTL', key) < tonumber(ARGV[1]) then
    if redis.call('PEXPIRE', key, ARGV[1]) == 0 and ARGV[2] == '1' then  -- even if full
      redis.call('HSET', key, 'count', 0)
      redis.call('PEXPIRE', key, ARGV[1])
    end
  end
end
