-- Returns a queue's Holdups, with the age in microseconds. Changes nothing.
-- ARGV: the channels' prefix, the queue

local MOST_PASSED = 3000  -- held jobs, which bounds the time that one call takes
local counts, prefix = queues.get(ARGV[2]), ARGV[2] .. ' '
if not counts then return {0, 0, 0, 0} end
local border = prefix .. sortable(now + 1)

local function oldest_since()
  local from, passed, step = '[' .. prefix, 0, 4
  while true do
    local names, members = {}, redis.call('ZRANGE', KEYS[17], from, '(' .. border, 'BYLEX', 'LIMIT', '0', step)
    if #members == 0 then return now end
    for i, member in ipairs(members) do names[i] = name_in_dues(member, prefix) end
    jobs.load(names)
    for _, name in ipairs(names) do
      local job = jobs.get(name)
      if job.stage ~= 'held' or passed >= MOST_PASSED then return job.since end
    end
    from, passed, step = '(' .. members[#members], passed + step, math.min(2 * step, 256)
  end
end

local fell_due = rank_of(KEYS[12], border) - rank_of(KEYS[12], prefix)
local not_due = rank_of(KEYS[17], prefix .. '\255') - rank_of(KEYS[17], border)
local behind = (counts.timer or 0) + (counts.behind or 0) - not_due - fell_due
return {fell_due, math.max(0, behind), counts.limited or 0, now - oldest_since()}
