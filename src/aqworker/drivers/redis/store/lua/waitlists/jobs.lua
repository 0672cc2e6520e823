-- Moving a job between its stages: 'behind' another of its sequence, on a 'timer', in its 'line',
-- 'held', or stepped 'aside'. Each queue counts its jobs by stage.
-- A sequence is a list whose jobs name the ones `before` and `after` them. `tails` has its end.

local function count(job, change)
  local counts = queues.get(job.queue)
  counts[job.stage] = (counts[job.stage] or 0) + change
  queues.set(job.queue, counts)
end

local function enter(stage, name, job)
  job.stage = stage
  count(job, 1)
  jobs.set(name, job)
end

local function timer_of(name, job) return job.queue .. ' ' .. sortable(job.due) .. name end

-- `dues` has each job that has a message, by when that is or was due. Only operators read it.
local function set_since(since, name, job)
  local function member() return string.format('%s %014x%014x', job.queue, job.since, job.serial) .. name end
  if job.since then dues.remove(member()) end
  job.since = since
  if since then dues.add(member()) end
end

local function hold_of(name, hold)
  return string.format('%s %014x%014x', hold.owner, hold.number, hold.turn) .. name
end

local function end_hold(name, job)
  local hold = job.hold
  holds.remove(hold_of(name, hold))
  job.hold = nil
  if not hold.gate then return end
  local gate = gates.get(hold.gate)
  gate.held = gate.held - 1
  if gate.queue[1] and not gate.is_paced then wake(gate.queue[1]) end
  save_gate(hold.gate, gate)
end

local function leave_stage(name, job)
  if job.stage == 'line' then
    leave_line(name, job)
  elseif job.stage == 'held' then
    end_hold(name, job)
  elseif job.stage == 'timer' then
    timers.remove(timer_of(name, job))
  end
  count(job, -1)
end

-- Puts a job that is in no stage as far on as it can go.
local function advance(name, job, ahead)
  if job.before then return enter('behind', name, job) end
  if job.due and job.due > now then
    timers.add(timer_of(name, job))
    news[job.queue] = true
    return enter('timer', name, job)
  end
  job.due = nil
  join_line(name, job, ahead)
  enter('line', name, job)
end

local function set_due(due, name, job)
  if job.stage ~= 'timer' and job.stage ~= 'behind' then return end
  local is_news = news[job.queue] or not (due and job.due and due >= job.due and due > now)
  leave_stage(name, job)
  job.due = due
  if due or job.since > now then set_since(due or now, name, job) end
  advance(name, job)
  if not is_news then news[job.queue] = nil end
end

local function set_tags(name, job, new)
  if job.tags then for _, tag in ipairs(job.tags) do tags.remove(tag .. ' ' .. name) end end
  if new then for _, tag in ipairs(new) do tags.add(tag .. ' ' .. name) end end
  job.tags = new
end

-- `waiter` is as waitlists.py packs it.
local function take_turn(name, job, waiter, body)
  job.turn, job.line, job.size = waiter.turn, job.queue .. waiter.line, #body
  job.priority, job.fair_key = waiter.priority, waiter.fair_key
  job.due = waiter.delay and now + waiter.delay
  set_since(job.due or now, name, job)
  job.crashes, job.started, job.merged, job.latest = nil, nil, nil, nil
  set_tags(name, job, waiter.tags)
  bodies.set(name, body)
  jobs.set(name, job)
end

local function forget(name, job)
  leave_stage(name, job)
  set_tags(name, job, nil)
  set_since(nil, name, job)
  bodies.set(name, nil)
  jobs.set(name, nil)
  all.remove(job.queue .. ' ' .. sortable(job.serial) .. name)
  local counts = queues.get(job.queue)
  counts.jobs = counts.jobs - 1
  queues.set(job.queue, counts.jobs > 0 and counts)

  if job.before then
    local before = jobs.get(job.before)
    before.after = job.after
    jobs.set(job.before, before)
  end
  if job.after then
    local after = jobs.get(job.after)
    after.before = job.before
    leave_stage(job.after, after)
    advance(job.after, after)
  elseif job.sequence then
    tails.set(job.sequence, job.before)
  end
end

local function hurry(names)
  jobs.load(names)
  for _, name in ipairs(names) do
    local job = jobs.get(name)
    if job and job.stage == 'aside' then
      forget(name, job)
    elseif job then
      job.latest = nil
      set_tags(name, job, nil)
      jobs.set(name, job)
      set_due(nil, name, job)
    end
  end
end

-- Returns the jobs that were found, as waitlists.py reads them: a packed list, and their bodies.
local function listed(names, found)
  bodies.load(names)
  local their_bodies = {}
  for i, name in ipairs(names) do their_bodies[i] = bodies.get(name) end
  return {cmsgpack.pack(found), their_bodies}
end

local function listed_as_stored(names)
  local found = {}
  for i, name in ipairs(names) do found[i] = {name, jobs.get(name).merged or false} end
  return listed(names, found)
end

-- See MessageState in drivers/scans.py.
local function standing_of(job)
  if job.stage == 'held' then return 'held' end
  if job.stage ~= 'line' and job.since > now then return 'delayed' end
  return job.stage == 'behind' and 'behind' or 'ready'
end

local function name_in_dues(member, prefix) return string.sub(member, #prefix + 2 * DIGITS + 1) end

-- Lists the jobs of some members of `dues`, up to the one that uses up `bytes_left`.
local function listed_by_time(prefix, members, bytes_left)
  local names, found = {}, {}
  for i, member in ipairs(members) do names[i] = name_in_dues(member, prefix) end
  jobs.load(names)
  for i, name in ipairs(names) do
    local job = jobs.get(name)
    found[i] = {job.since, job.serial, standing_of(job), job.merged and name or ''}
    bytes_left = bytes_left - job.size
    if bytes_left <= 0 then break end
  end
  return listed({unpack(names, 1, #found)}, found)
end

-- How many members of an index come before a prefix. ZLEXCOUNT would need a further right.
local function rank_of(key, prefix)
  local first = redis.call('ZRANGE', key, '[' .. prefix, '+', 'BYLEX', 'LIMIT', '0', '1')[1]
  return first and redis.call('ZRANK', key, first) or redis.call('ZCARD', key)
end
