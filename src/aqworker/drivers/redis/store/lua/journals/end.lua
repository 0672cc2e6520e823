-- Ends a job's journal, and makes its suspended message due.
-- ARGV: the journal's key, the job, lifetime in ms, 1 to keep the entries
-- A journal ends once. Its entries are freed in the background, however many there are.

local head, now = load_head(), now_ms()
if head.expires == 0 or head.state ~= LIVE or (head.job ~= ARGV[2] and head.job ~= '') then return end

even_if_full()
head.state, head.run = ENDED, ''
if ARGV[4] == '0' then
  redis.call('UNLINK', journal)
  head.state, head.entries, head.entry_bytes = ENDED_WITHOUT_ENTRIES, 0, 0
end
save_head(head, now + ARGV[3])
make_due(ARGV[1], now)
