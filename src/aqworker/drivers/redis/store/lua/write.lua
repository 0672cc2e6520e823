-- Stores jobs' records, pushes each change to its followers, and lists the jobs that are new.
-- KEYS: the jobs, then the index of unfinished jobs if any is to be listed
-- ARGV: suffix of the channels, 1 if followers may be on other servers, the members to list, each
--       job's value, and the lifetimes in ms: the longest, then each job's unless all are equal
-- A final record never changes, a job never goes back a step, and no job overwrites another.

local NEW_JOB = '0 1 '  -- how the first value of a job begins
local members = ARGV[3]
local count = members == '' and #KEYS or #KEYS - 1
local longest = ARGV[count + 4]

-- Stores the first jobs, for as long as they are new and unknown. Returns the index of the next.
local function add_new()
  for index = 1, count do
    local value, lifetime = ARGV[index + 3], ARGV[count + index + 4] or longest
    if string.sub(value, 1, 4) ~= NEW_JOB then return index end
    -- A full Redis refuses this even for a job that it has, such as a workflow that shows progress.
    local reply = redis.pcall('SET', KEYS[index], value, 'PX', lifetime, 'NX')
    if not (reply and reply.ok) then return index end
  end
end

-- A command costs far more than an argument does, so usually only SET is called for each job.
local function count_followers()
  local channels = {}
  for index = 1, count do channels[index] = KEYS[index] .. ARGV[1] end
  return ARGV[2] == '0' and redis.pcall('PUBSUB', 'NUMSUB', unpack(channels)) or {}
end

-- Whether this is the first value of a job, or the large arguments that come with it.
local function is_new(key, value)
  local start = string.sub(value, 1, 4)
  return start == NEW_JOB or start == '1 0 ' and string.find(key, '\0arguments:', 1, true)
end

local function write_from(first)
  local stored, written, followers = redis.call('MGET', unpack(KEYS, 1, count)), {}, nil
  for index = first, count do
    local key, value = KEYS[index], ARGV[index + 3]
    local old = written[key] or stored[index]
    if not old or replaces(value, old) then
      local is_new_job = not old and is_new(key, value)  -- which has no followers yet
      if not is_new_job and not followers then
        followers = count_followers()
        redis.call('PERSIST', key)  -- even if full: old jobs must end, or no queue could drain
      end
      redis.call('SET', key, value, 'PX', ARGV[count + index + 4] or longest)
      written[key] = value
      if not is_new_job and followers[2 * index] ~= 0 then
        -- Redis drops a subscriber that falls far behind, so a large record is left to be fetched.
        local record = #value <= 4096 and string.match(value, '\n(.*)') or ''
        redis.pcall('PUBLISH', key .. ARGV[1], record)  -- if forbidden, followers look again later
      end
    end
  end
end

local first = add_new()
if first then write_from(first) end
if members ~= '' then pcall(list_new, KEYS[count + 1], longest, members) end
