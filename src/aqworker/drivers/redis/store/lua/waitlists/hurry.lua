-- Ends the delays of revoked jobs, and forgets those that have stepped aside.
-- ARGV: the channels' prefix, then the jobs

even_if_full()
hurry({unpack(ARGV, 2)})
commit(ARGV[1])
