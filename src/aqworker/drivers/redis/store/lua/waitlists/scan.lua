-- Lists a page of a queue's jobs in order of time. Changes nothing.
-- ARGV: the channels' prefix; the queue; 1 to go back through those that are due, or 0 to go forward
--       through the rest; the time and serial at which to start; the most jobs; the size at which to stop

local prefix, time, serial = ARGV[2] .. ' ', tonumber(ARGV[4]), tonumber(ARGV[5])
local start, border = prefix .. sortable(time) .. sortable(serial), prefix .. sortable(now + 1)
local range = {time > now and '[' .. start or '[' .. border, '(' .. prefix .. '\255', 'BYLEX'}
if ARGV[3] == '1' then
  range = {time > now and '(' .. border or '(' .. start .. '\255', '[' .. prefix, 'BYLEX', 'REV'}
end
for _, word in ipairs({'LIMIT', '0', ARGV[6]}) do range[#range + 1] = word end
return listed_by_time(prefix, redis.call('ZRANGE', KEYS[17], unpack(range)), tonumber(ARGV[7]))
