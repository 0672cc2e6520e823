-- Adds jobs, and returns for each the job that now has its message.
-- ARGV: the channels' prefix, 1 if even a full Redis must take them, the packed waiters, then their bodies
-- `latest` is set while later calls can be merged into a job, and bounds when it is due.

local function add(name, waiter, body)
  local job = {queue = waiter.queue, sequence = waiter.sequence, serial = next_serial()}
  take_turn(name, job, waiter, body)
  job.latest = waiter.max_delay and now + waiter.max_delay
  if job.due and job.latest and job.latest < job.due then
    job.due = job.latest
    set_since(job.due, name, job)
  end
  all.add(job.queue .. ' ' .. sortable(job.serial) .. name)
  local counts = queues.get(job.queue) or {name = waiter.queue_name, jobs = 0}
  counts.jobs = counts.jobs + 1
  queues.set(job.queue, counts)

  if job.sequence then
    job.before = tails.get(job.sequence)
    tails.set(job.sequence, name)
  end
  if job.before then
    local before = jobs.get(job.before)
    before.after = name
    jobs.set(job.before, before)
  end
  advance(name, job)
end

local function merge(name, job, waiter, body)
  job.merged, job.size = true, #body
  bodies.set(name, body)
  jobs.set(name, job)
  set_due(math.min(now + (waiter.delay or 0), job.latest), name, job)
end

local function put(waiter, body)
  local name = waiter.job
  local job = jobs.get(name)
  if job then
    if waiter.turn > job.turn and job.hold then
      take_turn(name, job, waiter, body)
    elseif waiter.turn > job.turn then
      leave_stage(name, job)
      take_turn(name, job, waiter, body)
      advance(name, job)
    end
    return name
  end
  local last = waiter.max_delay and waiter.sequence and tails.get(waiter.sequence)
  if last and jobs.get(last).latest then
    merge(last, jobs.get(last), waiter, body)
    return last
  end
  add(name, waiter, body)
  return name
end

local waiters, names, sequences = cmsgpack.unpack(ARGV[3]), {}, {}
for i, waiter in ipairs(waiters) do names[i], sequences[#sequences + 1] = waiter.job, waiter.sequence end
tails.load(sequences)
for _, sequence in ipairs(sequences) do names[#names + 1] = tails.get(sequence) end
jobs.load(names)

if ARGV[2] == '1' then even_if_full() end
-- A full Redis refuses a script's first write only, so that has to be one that needs memory.
if not jobs.get(waiters[1].job) then redis.call('HSET', KEYS[3], waiters[1].job, '') end
local kept_in = {}
for i, waiter in ipairs(waiters) do kept_in[i] = put(waiter, ARGV[i + 3]) end
if kept_in[1] ~= waiters[1].job then bodies.set(waiters[1].job, nil) end
commit(ARGV[1])
return cmsgpack.pack(kept_in)
