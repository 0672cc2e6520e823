-- Stores jobs' records, and pushes each change to its followers.
-- KEYS: the jobs
-- ARGV: suffix of the channels, 1 if followers may be on other servers, then for each job: value,
--       lifetime in ms
-- A final record never changes, a job never goes back a step, and no job overwrites another.

local NEW_JOB = '0 1 '  -- how the first value of a job begins
if #KEYS == 1 and string.sub(ARGV[3], 1, 4) == NEW_JOB then  -- a lone enqueue takes one command
  -- A full Redis refuses this even for a job that it has, such as a workflow that shows progress.
  local reply = redis.pcall('SET', KEYS[1], ARGV[3], 'PX', ARGV[4], 'NX')
  if reply and reply.ok then return end
end

-- A command costs far more than an argument does, so usually only SET is called for each job.
local function count_followers()
  local channels = {}
  for index, key in ipairs(KEYS) do channels[index] = key .. ARGV[1] end
  return ARGV[2] == '0' and redis.pcall('PUBSUB', 'NUMSUB', unpack(channels)) or {}
end

-- Whether this is the first value of a job, or the large arguments that come with it.
local function is_new(key, value)
  local start = string.sub(value, 1, 4)
  return start == NEW_JOB or start == '1 0 ' and string.find(key, '\0arguments:', 1, true)
end

local stored, written, followers = redis.call('MGET', unpack(KEYS)), {}, nil
for index, key in ipairs(KEYS) do
  local value, old = ARGV[2 * index + 1], written[key] or stored[index]
  if not old or replaces(value, old) then
    local is_new_job = not old and is_new(key, value)  -- which has no followers yet
    if not is_new_job and not followers then
      followers = count_followers()
      redis.call('PERSIST', key)  -- even if full: old jobs must end, or no queue could drain
    end
    redis.call('SET', key, value, 'PX', ARGV[2 * index + 2])
    written[key] = value
    if not is_new_job and followers[2 * index] ~= 0 then
      -- Redis drops a subscriber that falls far behind, so a large record is left to be fetched.
      local record = #value <= 4096 and string.match(value, '\n(.*)') or ''
      redis.pcall('PUBLISH', key .. ARGV[1], record)  -- if forbidden, followers look again later
    end
  end
end
