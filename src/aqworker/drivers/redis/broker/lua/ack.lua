-- Removes finished messages from a lane, whoever holds them now: the work has been done.
-- KEYS: stream
-- ARGV: the entry ids, with spaces between them

local ids = {}
for id in string.gmatch(ARGV[1], '%S+') do ids[#ids + 1] = id end
remove(KEYS[1], ids)
