-- Gives schedules new positions.
-- ARGV: each schedule's name, fingerprint and `next` as they were read, then its next, due and last
-- A schedule that has been changed, deleted or advanced since it was read is left alone.

for index = 1, #ARGV, 6 do
  local name = ARGV[index]
  local fingerprint, next_tick = load_head(name)
  if fingerprint == ARGV[index + 1] and next_tick == ARGV[index + 2] then
    save_head(name, fingerprint, unpack(ARGV, index + 3, index + 5))
  end
end
