-- Takes jobs out of the index of failures.
-- KEYS: the index
-- ARGV: the members, without their search texts

for _, head in ipairs(ARGV) do
  local start = head .. '\255'
  local members = redis.call('ZRANGE', KEYS[1], '[' .. start, '(' .. start .. '\255', 'BYLEX')
  if #members > 0 then redis.call('ZREM', KEYS[1], unpack(members)) end
end
