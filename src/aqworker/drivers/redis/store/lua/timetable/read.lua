-- Returns {body, next, due, last} for each of the first names, or {} for one that is not saved.
-- ARGV: the bytes at which to stop, then the names
-- If Redis has evicted a part of a schedule, the rest is removed, or it would be due for ever.

local rows, room = {}, tonumber(ARGV[1])
for index = 2, #ARGV do
  local name = ARGV[index]
  local _, next_tick, last = load_head(name)
  local body = next_tick and redis.call('HGET', bodies, name)
  local due_at = body and redis.call('ZSCORE', due, name)
  if not due_at then forget(name) end
  rows[index - 1] = due_at and {body, next_tick, whole(due_at), last} or {}
  room = room - #(body or '')
  if room <= 0 then break end
end
return rows
