-- The waitlists' keys, and the lines in them. docs/formats.md says what each key holds.
-- Every script gets the same KEYS, and ends with `commit`.
-- A line is in `turns` or in `naps` exactly while it has jobs. A gate is stored exactly while jobs
-- that have passed it are held, or lines queue at it.

local owners, paces = KEYS[1], KEYS[2]
local bodies, jobs, tails = cached_hash(KEYS[3], true), cached_hash(KEYS[4]), cached_hash(KEYS[5], true)
local lines, rounds, gates = cached_hash(KEYS[6]), cached_hash(KEYS[7]), cached_hash(KEYS[8])
local queues, all, ready = cached_hash(KEYS[9]), cached_index(KEYS[10]), cached_index(KEYS[11])
local timers, holds = cached_index(KEYS[12]), cached_index(KEYS[13])
local turns, naps, tags = cached_index(KEYS[14]), cached_index(KEYS[15]), cached_index(KEYS[16])
local dues = cached_index(KEYS[17])

local clock = redis.call('TIME')
local now = clock[1] * 1e6 + clock[2]  -- all times are in microseconds
local news = {}  -- the queues whose watchers are to be told

local DIGITS = 14
local function sortable(number) return string.format('%014x', number) end

-- Splits a member that is a prefix, a sortable number and a name.
local function number_and_name(member, prefix)
  local at = #prefix + DIGITS
  return tonumber(string.sub(member, #prefix + 1, at), 16), string.sub(member, at + 1)
end

-- Serials give an order that no change of the clock upsets. No queue's slug is empty.
local function next_serial()
  local serial = (queues.get('') or 0) + 1
  queues.set('', serial)
  return serial
end

local function even_if_full() redis.call('PERSIST', KEYS[9]) end

local function commit(channel)
  -- Bodies come first, so that a full Redis refuses new jobs before anything has been written.
  for _, each in ipairs({bodies, jobs, tails, lines, rounds, gates, queues}) do each.flush() end
  for _, each in ipairs({all, ready, timers, holds, turns, naps, tags, dues}) do each.flush() end
  if redis.call('HLEN', KEYS[9]) == 1 then redis.call('DEL', KEYS[9]) end  -- only the serial is left
  for queue in pairs(news) do redis.pcall('PUBLISH', channel .. queue, '') end  -- or they look later
end

-- A line's name is its lane, which is "queue track ", then "task limit-key ".
local function listing(name, number)
  return string.format('%s%014x%s', string.match(name, '^%S+ %S+ '), number, name)
end

local function unlist(name, line)
  if line.turn then turns.remove(listing(name, line.turn)) end
  if line.nap then naps.remove(listing(name, line.nap)) end
  line.turn, line.nap = nil, nil
end

local function send_to_back(name, line)
  unlist(name, line)
  line.turn = next_serial()
  turns.add(listing(name, line.turn))
  lines.set(name, line)
end

local function nap_until(time, name, line)
  unlist(name, line)
  line.nap = time
  naps.add(listing(name, time))
  lines.set(name, line)
end

local function wake(name)
  local line = lines.get(name)
  if line.turn then return end
  send_to_back(name, line)
  news[string.match(name, '^%S+')] = true
end

local function save_gate(name, gate)
  gates.set(name, (gate.held > 0 or #gate.queue > 0) and gate)
end

-- Each queue counts the jobs in its lines that queue at a gate.
local function count_limited(line_name, change)
  local queue = string.match(line_name, '^%S+')
  local counts = queues.get(queue)
  counts.limited = (counts.limited or 0) + change
  queues.set(queue, counts)
end

local function leave_gate_queue(name, line)
  if not line.gate then return end
  local gate = gates.get(line.gate)
  for place, each in ipairs(gate.queue) do
    if each == name then
      table.remove(gate.queue, place)
      if place == 1 then gate.kept_until = nil end
      if place == 1 and gate.queue[1] then wake(gate.queue[1]) end
      break
    end
  end
  save_gate(line.gate, gate)
  count_limited(name, -line.size)
  line.gate = nil
  lines.set(name, line)
end

-- A member of `ready` is the job's level, its round, its serial and its name.
local function level_of(job) return job.line .. string.char(77 - job.priority) end
local function share_of(job) return level_of(job) .. (job.fair_key or '') end  -- a field of `rounds`
local function place_of(name, job)
  return string.format('%s%014x%014x', level_of(job), job.round, job.serial) .. name
end
local function name_at(place, line) return string.sub(place, #line + 2 * DIGITS + 2) end

local earliest_rounds = {}

local function earliest_round(level, line)
  if not earliest_rounds[level] and line.size > 0 then
    ready.flush()
    local first = ready.between(level .. sortable(1), level, '1')[1]
    earliest_rounds[level] = first and number_and_name(first, level)
  end
  return earliest_rounds[level] or 0
end

local function join_line(name, job, ahead)
  local line = lines.get(job.line) or {size = 0}
  job.round = 0
  if not ahead then
    local level, share = level_of(job), share_of(job)
    local last = line.size > 0 and rounds.get(share) or {earliest_round(level, line), 0}
    job.round = last[1] + 1
    rounds.set(share, {job.round, last[2] + 1})
    if last[1] == 0 then earliest_rounds[level] = 1 end
  end
  ready.add(place_of(name, job))
  line.size, line.may_have_lost = line.size + 1, line.may_have_lost or job.crashes
  lines.set(job.line, line)
  if line.gate then count_limited(job.line, 1) end
  if line.size == 1 then wake(job.line) end
end

local function leave_line(name, job)
  ready.remove(place_of(name, job))
  if job.round > 0 then
    local share = share_of(job)
    local last = rounds.get(share)
    last[2] = last[2] - 1
    rounds.set(share, last[2] > 0 and last)
    earliest_rounds[level_of(job)] = nil
  end
  job.round = nil
  local line = lines.get(job.line)
  line.size = line.size - 1
  if line.gate then count_limited(job.line, -1) end
  if line.size == 0 then
    leave_gate_queue(job.line, line)
    unlist(job.line, line)
  end
  lines.set(job.line, line.size > 0 and line)
end

-- `scores` are for ZADD. A pace is dropped once it has passed, and the key goes with the last.
local function set_paces(scores)
  redis.call('ZREMRANGEBYSCORE', paces, '-inf', whole(now))
  in_parts('ZADD', paces, scores)
  local last = redis.call('ZRANGE', paces, -1, -1, 'WITHSCORES')[2]
  redis.call('PEXPIREAT', paces, whole(last / 1000 + 1))
end
