-- Saves and deletes schedules, in order. Returns 1 for each change that made a difference.
-- ARGV: how many ms to remember an id, then each change's name, body, at, first, id, fingerprint
-- A change with an id is applied once. A new body keeps a tick that is still owed.

local function apply(name, body, at, first, fingerprint)
  if body == '' then return forget(name) end
  local old, next_tick, last = load_head(name)
  if old == fingerprint then return 0 end
  if not old or tonumber(next_tick) > tonumber(at) then next_tick = first end
  redis.call('HSET', bodies, name, body)
  save_head(name, fingerprint, next_tick, next_tick, last or '0')
  return 1
end

local now, answers, has_noted = now_ms(), {}, false
for index = 2, #ARGV, 6 do
  local name, body, at, first, id, fingerprint = unpack(ARGV, index, index + 5)
  local is_new = id == '' or redis.call('ZADD', applied, 'NX', whole(now + ARGV[1]), id) == 1
  answers[#answers + 1] = is_new and apply(name, body, at, first, fingerprint) or 0
  has_noted = has_noted or id ~= ''
end
if has_noted then
  redis.call('ZREMRANGEBYSCORE', applied, '-inf', whole(now))
  redis.call('PEXPIRE', applied, ARGV[1])
end
return answers
