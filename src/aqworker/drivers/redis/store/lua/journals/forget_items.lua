-- Deletes the stream of a job that has ended for good.
-- ARGV: the job

local head = load_head()
if head.job == ARGV[1] and head.state == ENDED_WITHOUT_ENTRIES then
  redis.call('UNLINK', stream)  -- even if full
  head.items, head.item_bytes = 0, 0
  save_head(head)
end
