-- Renews the lease under which a process holds jobs, and evicts the holders that have lost theirs.
-- ARGV: see connection/lua/lease.lua. The channel is the channels' prefix.

local function holders()
  local found, first = {}, holds.first('', '1')[1]
  while first do
    found[#found + 1] = string.match(first, '^%S+')
    first = holds.between(found[#found] .. '!', '', '1')[1]
  end
  return found
end

local has_evicted = false
local had_no_lease = renew(owners, 0, holders, function(owner)
  local names = holds.first(owner .. ' ', '-1')
  for i, member in ipairs(names) do names[i] = string.sub(member, #owner + 2 * DIGITS + 2) end
  jobs.load(names)
  for _, name in ipairs(names) do
    local job = jobs.get(name)
    local is_current = job.turn == job.hold.turn
    if is_current then job.crashes = (job.crashes or 0) + 1 end
    leave_stage(name, job)
    advance(name, job, is_current)
    has_evicted = true
  end
  holds.flush()
end)
if has_evicted then commit(ARGV[4]) end
return had_no_lease
