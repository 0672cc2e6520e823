-- Lists new jobs on a sharded server. On any other, write.lua does.
-- KEYS: the index of unfinished jobs
-- ARGV: lifetime in ms, the members

list_new(KEYS[1], ARGV[1], ARGV[2])
