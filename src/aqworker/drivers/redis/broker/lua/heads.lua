-- Returns the messages that are first in some lanes: ready, fallen due and delayed. Changes nothing.
-- KEYS: the stream and the delayed set of each lane

local found, now = {}, whole(now_ms())

local function add_first_entry(stream, from)
  local entry = redis.call('XRANGE', stream, from, '+', 'COUNT', 1)[1]
  if entry then found[#found + 1] = entry[2][2] end
end

local function add_first_member(delayed, from, to)
  local member = redis.call('ZRANGE', delayed, from, to, 'BYSCORE', 'LIMIT', 0, 1)[1]
  if member then found[#found + 1] = string.sub(member, PREFIX + 1) end
end

for i = 1, #KEYS, 2 do
  local stream, delayed = KEYS[i], KEYS[i + 1]
  if redis.call('XLEN', stream) > 0 then
    -- An entry that has been delivered is pending for as long as it is in the stream.
    local returned, last_pending = pending(stream, RETURNED, 1)[1], of_group('XPENDING', stream, GROUP)[3]
    add_first_entry(stream, returned and returned[1] or last_pending and '(' .. last_pending or '-')
  end
  add_first_member(delayed, '-inf', now)
  add_first_member(delayed, '(' .. now, '+inf')
end
return found
