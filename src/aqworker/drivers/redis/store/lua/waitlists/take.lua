-- Holds the next jobs. Returns nil if the caller has no lease. Otherwise it returns the packed
-- jobs, their bodies, and the time until it is worth asking again, unless that is never.
-- ARGV: the channels' prefix, the caller, the packed request
-- A gate never has more held jobs than its concurrency, and starts are an interval apart.

local MOST_WOKEN, MOST_VISITS = '1000', 3000  -- which bound the time that one call takes
local owner, request = ARGV[2], cmsgpack.unpack(ARGV[3])
if redis.call('HEXISTS', owners, owner) == 0 then return nil end
if redis.call('EXISTS', KEYS[9]) == 0 then return {cmsgpack.pack({}), {}, false} end  -- no queue has jobs
even_if_full()

local left, bytes_left, names, taken, starts = request.most, request.max_bytes, {}, {}, {}

local function lane_in(queue) return queue .. ' ' .. request.track .. ' ' end

local function due_in(index, prefix)
  local found = index.between(prefix, prefix .. sortable(now), MOST_WOKEN)
  for i, member in ipairs(found) do found[i] = select(2, number_and_name(member, prefix)) end
  return found
end

local function wake_due(queue)
  local due = due_in(timers, queue .. ' ')
  jobs.load(due)
  for _, name in ipairs(due) do set_due(nil, name, jobs.get(name)) end
  due = due_in(naps, lane_in(queue))
  lines.load(due)
  for _, name in ipairs(due) do send_to_back(name, lines.get(name)) end
end

local function next_lines()
  turns.flush()
  local found, turn_of = {}, {}
  for _, queue in ipairs(request.queues) do
    local lane = lane_in(queue)
    for _, member in ipairs(turns.first(lane, left)) do
      local turn, name = number_and_name(member, lane)
      found[#found + 1], turn_of[name] = name, turn
    end
  end
  if #request.queues > 1 then table.sort(found, function(a, b) return turn_of[a] < turn_of[b] end) end
  for i = #found, left + 1, -1 do found[i] = nil end
  lines.load(found)
  return found
end

local gate_names, their_terms = {}, {}

local function gate_of(line_name)
  if gate_names[line_name] == nil then
    local task, key = string.match(line_name, '^%S+ %S+ (%S*) (%S*) ')
    local terms = request.terms[task]
    gate_names[line_name], their_terms[line_name] = terms and terms.limit .. ' ' .. key or false, terms
  end
  return gate_names[line_name] or nil, their_terms[line_name]
end

-- In `paces`, a gate's own name has its next start, and the name after a '!' how long it is shut.
local next_start = {}

local function load_gates(line_names)
  local wanted, members = {}, {}
  for _, line_name in ipairs(line_names) do
    local name, terms = gate_of(line_name)
    if name and not next_start[name] then
      -- That is the latest, since the rate may have been raised or removed after the last start.
      local latest = terms.interval > 0 and now + request.horizon + terms.interval or now
      wanted[#wanted + 1], next_start[name] = name, latest
      members[#members + 1], members[#members + 2] = name, '!' .. name
    end
  end
  gates.load(wanted)
  in_parts('ZMSCORE', paces, members, function(scores, skipped)
    for i = 1, #scores, 2 do
      local name = members[skipped + i]
      local booked = tonumber(scores[i]) or 0
      if booked > next_start[name] then
        booked = next_start[name]
        redis.call('ZADD', paces, whole(booked), name)
      end
      next_start[name] = math.max(now, booked, tonumber(scores[i + 1]) or 0)
    end
  end)
end

-- Returns how many of a line's jobs may pass. With none, it also returns when to look again.
local function room_at(name, gate, terms, line_name)
  local room, start = (terms.concurrency or left + gate.held) - gate.held, next_start[name]
  gate.is_paced = nil
  if start > now + request.horizon then
    gate.is_paced, gate.kept_until = true, nil
    return 0, math.min(start - math.floor(request.horizon / 2), now + request.longest_rest)
  elseif room <= 0 then
    gate.kept_until = nil
    return 0, now + request.patience
  end
  local first = gate.queue[1]
  if first and first ~= line_name then
    gate.kept_until = math.min(gate.kept_until or math.huge, now + request.patience)
    if gate.kept_until > now then return 0, gate.kept_until end
    leave_gate_queue(first, lines.get(first))
    return room_at(name, gate, terms, line_name)
  end
  if terms.interval == 0 then return room end
  return math.min(room, 1 + math.floor((now + request.horizon - start) / terms.interval))
end

local function hold(name, job, gate_name, gate, terms)
  leave_stage(name, job)
  job.hold, job.latest = {owner = owner, number = request.number, turn = job.turn}, nil
  local start = now
  if gate then
    start, gate.held, job.hold.gate = next_start[gate_name], gate.held + 1, gate_name
    if terms.interval > 0 then
      job.hold.start, job.hold.next_start = start, start + terms.interval
      next_start[gate_name], starts[gate_name] = start + terms.interval, true
    end
  end
  holds.add(hold_of(name, job.hold))
  enter('held', name, job)
  left, bytes_left, names[#names + 1] = left - 1, bytes_left - job.size, name
  local crashes = job.crashes or job.started and 1 or 0
  taken[#names] = {
    name, job.merged or false, job.queue, job.turn, crashes, job.started or false, start - now}
end

-- Returns the first jobs of a line, as far as its gate could have room for them.
local function head_of(line_name, share)
  local gate_name, terms = gate_of(line_name)
  if gate_name then
    local gate = gates.get(gate_name)
    if next_start[gate_name] > now + request.horizon then return {} end
    if terms.concurrency then share = math.min(share, terms.concurrency - (gate and gate.held or 0)) end
    if terms.interval > 0 then share = math.min(share, 1 + math.floor(request.horizon / terms.interval)) end
  end
  local head = share > 0 and ready.first(line_name, share) or {}
  for i, place in ipairs(head) do head[i] = name_at(place, line_name) end
  return head
end

local function load_heads(line_names)
  local heads, wanted, shares = {}, {}, {}
  for i, line_name in ipairs(line_names) do
    heads[i] = head_of(line_name, math.ceil(left / #line_names))
    for _, name in ipairs(heads[i]) do wanted[#wanted + 1] = name end
  end
  jobs.load(wanted)
  for i, name in ipairs(wanted) do shares[i] = share_of(jobs.get(name)) end
  rounds.load(shares)
  return heads
end

-- A job whose worker was lost is handed out past a shut gate, with no start. Says if one was.
local function hand_out_lost(line_name, line)
  local name = line.may_have_lost and name_at(ready.first(line_name, '1')[1], line_name)
  if not (name and jobs.get(name).crashes) then
    line.may_have_lost = nil
    return false
  end
  hold(name, jobs.get(name))
  taken[#taken][7] = -1
  if line.size > 0 then send_to_back(line_name, line) end
  return true
end

local function visit(line_name, head)
  local line, gate_name, terms = lines.get(line_name), gate_of(line_name)
  if line.gate ~= gate_name then leave_gate_queue(line_name, line) end
  local gate = gate_name and (gates.get(gate_name) or {held = 0, queue = {}})
  local room, again = left, nil
  if gate then
    room, again = room_at(gate_name, gate, terms, line_name)
    if room == 0 then
      if not line.gate then
        gate.queue[#gate.queue + 1], line.gate = line_name, gate_name
        count_limited(line_name, line.size)
      end
      save_gate(gate_name, gate)
      return hand_out_lost(line_name, line) or nap_until(again, line_name, line)
    end
    leave_gate_queue(line_name, line)
  end

  for i = 1, math.min(#head, room, left) do
    if bytes_left > 0 then hold(head[i], jobs.get(head[i]), gate_name, gate, terms) end
  end
  if gate then save_gate(gate_name, gate) end
  if line.size > 0 then send_to_back(line_name, line) end
end

local function book_starts()
  local scores = {}
  for name in pairs(starts) do scores[#scores + 1], scores[#scores + 2] = whole(next_start[name]), name end
  if #scores > 0 then set_paces(scores) end
end

local function next_due()
  local soonest = math.huge
  for _, queue in ipairs(request.queues) do
    local lane = lane_in(queue)
    if turns.first(lane, '1')[1] then return 0 end
    for index, prefix in pairs({[timers] = queue .. ' ', [naps] = lane}) do
      local first = index.first(prefix, '1')[1]
      if first then soonest = math.min(soonest, (number_and_name(first, prefix))) end
    end
  end
  return soonest < math.huge and math.max(0, soonest - now)
end

for _, queue in ipairs(request.queues) do wake_due(queue) end
local visits = 0
while left > 0 and bytes_left > 0 and visits < MOST_VISITS do
  local due = next_lines()
  if #due == 0 then break end
  ready.flush()
  load_gates(due)
  local heads = load_heads(due)
  for i, name in ipairs(due) do
    if left > 0 and bytes_left > 0 then visit(name, heads[i]) end
  end
  visits = visits + #due
end
book_starts()
commit(ARGV[1])
local reply = listed(names, taken)
reply[3] = next_due()
return reply
