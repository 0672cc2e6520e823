-- Ends holds. Returns 1 or 0 for each, by whether it took effect.
-- ARGV: the channels' prefix, the caller, the packed settlements, then their successors' bodies

local END, STEP_ASIDE, RELEASE = 0, 1, 2
local owner, settlements, next_body, unused = ARGV[2], cmsgpack.unpack(ARGV[3]), 4, {}

local function settle(name, turn, number, change, began, ahead, successor)
  local job, body = jobs.get(name), successor and ARGV[next_body]
  if successor then next_body = next_body + 1 end
  if not job then return 0 end
  local hold = job.hold
  if not (hold and hold.owner == owner and hold.number == number and hold.turn == turn) then
    if change ~= END or hold or job.turn ~= turn then return 0 end
    forget(name, job)
    return 1
  end

  if hold.start and not began then unused[#unused + 1] = hold end
  local is_current = job.turn == turn
  if is_current and (change == END or (change == STEP_ASIDE and not job.sequence)) then
    forget(name, job)
    return 1
  end
  leave_stage(name, job)
  if not is_current then
    advance(name, job)
  elseif change == STEP_ASIDE then
    bodies.set(name, nil)
    set_since(nil, name, job)
    enter('aside', name, job)
  elseif change == RELEASE then
    advance(name, job, true)
  else
    take_turn(name, job, successor, body)
    advance(name, job, ahead)
  end
  return 1
end

local function give_back_starts()
  table.sort(unused, function(a, b) return a.start > b.start end)
  for _, hold in ipairs(unused) do
    if tonumber(redis.call('ZSCORE', paces, hold.gate)) == hold.next_start then
      redis.call('ZADD', paces, whole(hold.start), hold.gate)
      local gate = gates.get(hold.gate)
      if gate and gate.queue[1] then wake(gate.queue[1]) end
    end
  end
end

even_if_full()
local names, followers, passed, applied = {}, {}, {}, {}
for i, each in ipairs(settlements) do names[i] = each[1] end
jobs.load(names)
for _, name in ipairs(names) do
  local job = jobs.get(name)
  if job then followers[#followers + 1], passed[#passed + 1] = job.after, job.hold and job.hold.gate end
end
jobs.load(followers)
gates.load(passed)
for i, each in ipairs(settlements) do applied[i] = settle(unpack(each)) end
give_back_starts()
commit(ARGV[1])
return applied
