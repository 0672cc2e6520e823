-- Makes a run the journal's holder. Returns {standing}, and the head's summary after HELD.
-- ARGV: the holder, the journal's key, lifetime in ms, 1 to create it if need be
-- A journal that has a holder has no suspended message.

local key, turn, crashes = ARGV[5], tonumber(ARGV[2]), tonumber(ARGV[3])
local head = load_head()
local standing = standing_of(head)
if standing == SUPERSEDED or (standing == MISSING and ARGV[7] == '0') then return {standing} end
if head.turn == turn and head.crashes > crashes then return {CONTESTED} end

even_if_full()
head.job, head.turn, head.crashes, head.run = ARGV[1], turn, crashes, ARGV[4]
save_head(head, now_ms() + ARGV[6])
local message = redis.call('HGET', messages, key)
if message then drop_message(key, message) end
return {HELD, summary(head)}
