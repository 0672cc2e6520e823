-- Adds an entry from outside the job, and tells the followers. Returns {receipt}, and the job's
-- message if this has woken it.
-- ARGV: the journal's key, the channel, id, body, most entries, most bytes, lease in ms, then for a
--       signal the least lifetime in ms
-- A full Redis refuses a signal, as it does a new task. It takes an outcome, so that queues drain.

local STORED, TOO_LATE, FULL = 0, 1, 2
local key, channel, id, body, max_entries, max_bytes, lease_ms, signal_ttl = unpack(ARGV)
if has_entry(id) then return {STORED} end

local head, now = load_head(), now_ms()
if head.state == ENDED_WITHOUT_ENTRIES then return {TOO_LATE} end
if signal_ttl and head.state == ENDED then return {TOO_LATE} end
if not signal_ttl and head.expires == 0 then return {TOO_LATE} end
if head.entries >= tonumber(max_entries) or head.entry_bytes + #body > tonumber(max_bytes) then
  return {FULL}
end

if not signal_ttl then even_if_full() end
add_entry(head, id, body)
save_head(head, signal_ttl and math.max(head.expires, now + signal_ttl))
redis.pcall('PUBLISH', channel, '')  -- if forbidden, followers look again later

local wakes = tonumber(redis.call('ZSCORE', due, key))
if not wakes or (wakes > now and redis.call('SISMEMBER', leased, key) == 1) then return {STORED} end
lease(key, now + lease_ms)
return {STORED, redis.call('HGET', messages, key)}
