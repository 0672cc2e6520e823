-- Shared by the scripts of the journals. docs/formats.md says what each of their keys holds.
-- KEYS, in each: the five keys of the suspended jobs, then those of the one journal, if any

local messages, due, leased, labels, queues, journal, stream = unpack(KEYS)

local HELD, CONTESTED, SUPERSEDED, MISSING, BEHIND = 0, 1, 2, 3, 4
local LIVE, ENDED, ENDED_WITHOUT_ENTRIES = 0, 1, 2
local NUMBERS = {
  'state', 'turn', 'crashes', 'entries', 'entry_bytes', 'items', 'item_bytes', 'expires',
}
local PAGE_BYTES, LABEL_BYTES = 4194304, 16

local function even_if_full() redis.call('PERSIST', due) end

-- Splits a string of parts, each of which comes after its length.
local function parts_of(packed)
  local parts, at = {}, 1
  while at <= #packed do
    local length, start = struct.unpack('>I4', packed, at)
    parts[#parts + 1], at = string.sub(packed, start, start + length - 1), start + length
  end
  return parts
end

-- Returns the journal's head. That of a missing journal is blank, and `expires` at 0.
local function load_head()
  local stored = redis.call('HGET', journal, 'head') or '0 0 0 0 0 0 0 0\n\n'
  local numbers, run, job = string.match(stored, '^(.-)\n(.-)\n(.*)$')
  local head, next_number = {run = run, job = job}, string.gmatch(numbers, '%d+')
  for _, name in ipairs(NUMBERS) do head[name] = tonumber(next_number()) end
  return head
end

-- With `expires`, also sets when both of the journal's keys do.
local function save_head(head, expires)
  head.expires = expires or head.expires
  local numbers = {}
  for index, name in ipairs(NUMBERS) do numbers[index] = whole(head[name]) end
  local stored = table.concat(numbers, ' ') .. '\n' .. head.run .. '\n' .. head.job
  redis.call('HSET', journal, 'head', stored)
  if expires then
    redis.call('PEXPIREAT', journal, whole(expires))
    if head.items > 0 then redis.call('PEXPIREAT', stream, whole(expires)) end
  end
end

local function summary(head)
  return {head.job, head.entries, head.items, head.item_bytes, head.state}
end

-- ARGV must begin with a holder: job, turn, crashes, run.
local function standing_of(head)
  local job, turn, run = ARGV[1], tonumber(ARGV[2]), ARGV[4]
  if head.state ~= LIVE then return SUPERSEDED end
  if head.job == '' then return MISSING end
  if head.job ~= job or head.turn > turn then return SUPERSEDED end
  return head.turn == turn and head.run == run and HELD or CONTESTED
end

local function has_entry(id) return redis.call('HEXISTS', journal, '=' .. id) == 1 end

local function add_entry(head, id, body)
  redis.call('HSET', journal, whole(head.entries), body, '=' .. id, '')
  head.entries, head.entry_bytes = head.entries + 1, head.entry_bytes + #body
end

-- Returns a suspended job's queue, and its members of `labels`.
local function listing(key, message)
  local _, _, queue, own = unpack(parts_of(message))
  local members = {}
  for at = 1, #own, LABEL_BYTES do
    members[#members + 1] = string.sub(own, at, at + LABEL_BYTES - 1) .. key
  end
  return queue, members
end

local function drop_message(key, message)
  local queue, members = listing(key, message)
  redis.call('HDEL', messages, key)
  redis.call('ZREM', due, key)
  redis.call('SREM', leased, key)
  for _, member in ipairs(members) do redis.call('ZREM', labels, member) end
  if redis.call('HINCRBY', queues, queue, -1) <= 0 then redis.call('HDEL', queues, queue) end
end

local function lease(key, ends)
  redis.call('ZADD', due, whole(ends), key)
  redis.call('SADD', leased, key)
end

-- A job under a lease is being published already.
local function make_due(key, now)
  if redis.call('SISMEMBER', leased, key) == 0 then
    redis.call('ZADD', due, 'XX', 'LT', whole(now), key)
  end
end

-- Returns the keys of up to `most` suspended jobs that have a label, in order and after `cursor`.
local function labelled(label, cursor, most)
  local first, last = '(' .. label .. cursor, '(' .. label .. '\255'
  local keys = redis.call('ZRANGE', labels, first, last, 'BYLEX', 'LIMIT', 0, most)
  for index, member in ipairs(keys) do keys[index] = string.sub(member, LABEL_BYTES + 1) end
  return keys
end

-- Returns {key, message} for as many of these suspended jobs as fill a page.
local function page_of(keys)
  local page, bytes = {}, 0
  for index, key in ipairs(keys) do
    page[index] = {key, redis.call('HGET', messages, key)}
    bytes = bytes + #page[index][2]
    if bytes >= PAGE_BYTES then break end
  end
  return page
end
