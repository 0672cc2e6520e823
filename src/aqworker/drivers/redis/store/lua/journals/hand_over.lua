-- Gives a journal to the job that resumes its job. Returns 1 if it now belongs to the new one.
-- ARGV: the old job, the new job, lifetime in ms
-- A repeat leaves the new job's holder in place.

local head, old, new = load_head(), ARGV[1], ARGV[2]
if head.job == old and old ~= new and head.state ~= ENDED_WITHOUT_ENTRIES then
  head.job, head.state, head.turn, head.crashes, head.run = new, LIVE, 0, 0, ''
  save_head(head, now_ms() + ARGV[3])
end
return head.job == new and 1 or 0
