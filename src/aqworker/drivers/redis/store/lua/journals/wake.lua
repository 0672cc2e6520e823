-- Makes a page of the jobs with a label due. Returns the cursor, unless that page was the last.
-- ARGV: the label, the cursor (at first empty), the most jobs

local keys, now = labelled(ARGV[1], ARGV[2], ARGV[3]), now_ms()
if #keys > 0 then even_if_full() end
for _, key in ipairs(keys) do make_due(key, now) end
return keys[tonumber(ARGV[3])]
