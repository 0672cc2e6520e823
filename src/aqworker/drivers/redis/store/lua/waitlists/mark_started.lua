-- Marks a held turn as started. Returns 1 if the hold still stands.
-- ARGV: the channels' prefix, the caller, the job, the hold's turn and number

local job = jobs.get(ARGV[3])
local hold = job and job.hold
if not (hold and hold.owner == ARGV[2]) then return 0 end
if hold.turn ~= tonumber(ARGV[4]) or hold.number ~= tonumber(ARGV[5]) then return 0 end
even_if_full()
job.started = job.turn == hold.turn or nil
jobs.set(ARGV[3], job)
commit(ARGV[1])
return 1
