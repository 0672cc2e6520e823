-- Takes messages, and notes each in kombu's own record of unacknowledged messages.
-- KEYS: unacked, unacked_index, then for each priority step, most urgent first, each queue's list
-- ARGV: start of the tags, seconds from now to the holds' score, most messages, most bytes,
--       1 if earlier queues go first, then for each queue: name, most messages
-- Returns, for each message: the number of its list, its tag, and the message.
-- A message is always in a list or in `unacked`, from where any worker, also Celery's, restores it.

local score = tonumber(redis.call('TIME')[1]) + tonumber(ARGV[2])
local count, bytes, is_ordered = tonumber(ARGV[3]), tonumber(ARGV[4]), ARGV[5] == '1'
local queues, left, taken = (#ARGV - 5) / 2, {}, {}
for queue = 1, queues do left[queue] = tonumber(ARGV[5 + 2 * queue]) end

local has_left_some = false
for list = 1, #KEYS - 2 do
  local key, queue = KEYS[list + 2], (list - 1) % queues + 1
  if has_left_some and (is_ordered or queue == 1) then break end  -- or this would overtake them
  -- With no exchange, kombu restores a message to the queue that its routing key names.
  local route = ',"",' .. cjson.encode(ARGV[4 + 2 * queue]) .. ']'
  while count > 0 and bytes > 0 and left[queue] > 0 do
    local message = redis.call('RPOP', key)
    if not message then break end
    local tag = string.format('%s%04d %s', ARGV[1], #taken + 1, key)
    redis.call('HSET', KEYS[1], tag, '[' .. message .. route)
    redis.call('ZADD', KEYS[2], score, tag)
    taken[#taken + 1] = {list, tag, message}
    count, bytes, left[queue] = count - 1, bytes - #message, left[queue] - 1
  end
  has_left_some = has_left_some or left[queue] == 0
end
return taken
