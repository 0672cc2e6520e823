-- Removes a page of a queue's jobs that nobody holds, the last put first. Lists those that had a
-- message, and adds how many held jobs it has passed over, unless it has reached the first job.
-- ARGV: the channels' prefix, the queue, the most jobs, the size at which to stop, how many to skip

local prefix, most, bytes_left = ARGV[2] .. ' ', tonumber(ARGV[3]), tonumber(ARGV[4])
local page, doomed, names, held = all.last(prefix, ARGV[5], most), {}, {}, 0
for i, member in ipairs(page) do page[i] = select(2, number_and_name(member, prefix)) end
jobs.load(page)
for _, name in ipairs(page) do
  local job = jobs.get(name)
  if job.hold then
    held = held + 1
  elseif bytes_left > 0 then
    doomed[#doomed + 1] = name
    if job.stage ~= 'aside' then names[#names + 1], bytes_left = name, bytes_left - job.size end
  end
end

local reply = listed_as_stored(names)
even_if_full()
for _, name in ipairs(doomed) do forget(name, jobs.get(name)) end
commit(ARGV[1])
reply[3] = #page == most and held
return reply
