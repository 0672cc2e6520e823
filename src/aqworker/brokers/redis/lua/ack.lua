-- Removes finished messages from a lane, whoever holds them now: the work has been done.
-- KEYS: stream
-- ARGV: entry ids
-- An entry never leaves the pending list without leaving the stream.

remove(KEYS[1], ARGV)
