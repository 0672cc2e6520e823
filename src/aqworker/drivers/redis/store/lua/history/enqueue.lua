-- Lists new jobs.
-- KEYS: the index of unfinished jobs
-- ARGV: lifetime in ms, then the members
-- A full Redis lists none. It refuses their records too, and that is the error which counts.

local scored = {}
for index = 2, #ARGV do
  scored[2 * index - 3], scored[2 * index - 2] = '0', ARGV[index]
end
if type(redis.pcall('ZADD', KEYS[1], unpack(scored))) == 'number' then
  keep_for(KEYS[1], ARGV[1])
end
