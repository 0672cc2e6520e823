-- Takes messages from lanes, in the order given, without waiting.
-- KEYS: streams
-- ARGV: consumer, limit, most bytes
-- Returns {index of the stream, delivery counter, ids, messages} for each run of entries. An entry
-- with foreign fields has the list of them in place of a message.
-- Never takes more than `limit` in all, and takes a lane's returned messages before its new ones.
-- The message that reaches the most bytes is the last: any that were read after it are returned.

local consumer, room = ARGV[1], tonumber(ARGV[2])
local max_bytes = math.min(MAX_BYTES, tonumber(ARGV[3]))
local runs, bytes = {}, 0
even_if_full(KEYS[1])

-- A list for each entry would cost both the server and the worker more than the entry's strings.
local function add_run(index, counter, entries)
  local ids, messages = {}, {}
  for place = 1, #entries do
    local fields = entries[place][2]
    ids[place] = entries[place][1]
    messages[place] = #fields == 2 and fields[1] == 'm' and fields[2] or fields
  end
  runs[#runs + 1] = {index, counter, ids, messages}
end

for index, stream in ipairs(KEYS) do
  for _, waiting in ipairs(pending(stream, RETURNED, room)) do
    if bytes >= max_bytes then return runs end
    local claimed = redis.call('XCLAIM', stream, GROUP, consumer, 0, waiting[1])
    if claimed[1] then
      add_run(index, waiting[4], claimed)
      room, bytes = room - 1, bytes + #claimed[1][2][2]
    else
      redis.call('XACK', stream, GROUP, waiting[1])  -- deleted by hand
    end
  end
  if room > 0 then
    local entries, size = read_new_bounded(stream, consumer, room, max_bytes - bytes)
    while #entries > 1 and bytes + size - #entries[#entries][2][2] >= max_bytes do
      local excess = table.remove(entries)
      give_back(stream, excess[1], 0)
      size = size - #excess[2][2]
    end
    if #entries > 0 then
      add_run(index, 0, entries)
      room, bytes = room - #entries, bytes + size
    end
  end
  if room == 0 or bytes >= max_bytes then break end
end
return runs
