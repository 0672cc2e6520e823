-- Returns the keys of some of a queue's jobs, packed. Changes nothing.
-- ARGV: the channels' prefix; the queue; the most jobs; one in how many to choose of those that
--       nobody holds, or 0 for the held ones

local queue, most, one_in = ARGV[2], tonumber(ARGV[3]), tonumber(ARGV[4])
local prefix, names = queue .. ' ', {}

if one_in == 0 then
  for i, member in ipairs(redis.call('ZRANGE', KEYS[13], 0, most - 1)) do
    names[i] = name_in_dues(member, string.match(member, '^%S+ '))
  end
else
  local first, beyond = rank_of(KEYS[17], prefix), rank_of(KEYS[17], prefix .. '\255')
  for block = 0, most - 1 do
    -- The offsets follow the golden ratio, so that keys which are enqueued in turn are all met.
    local rank = first + math.floor((block + block * 0.6180339887 % 1) * one_in)
    if rank >= beyond then break end
    names[block + 1] = name_in_dues(redis.call('ZRANGE', KEYS[17], rank, rank)[1], prefix)
  end
end

jobs.load(names)
local found = {}
for _, name in ipairs(names) do
  local job = jobs.get(name)
  if job.queue == queue and (job.stage == 'held') == (one_in == 0) then
    local task, limit_key = string.match(job.line, '^%S+ %S+ (%S*) (%S*) ')
    local sequence = job.sequence and string.sub(job.sequence, #prefix + 1) or ''
    found[#found + 1] = {job.since, job.serial, standing_of(job), task, limit_key, job.fair_key or '', sequence}
  end
end
return cmsgpack.pack(found)
