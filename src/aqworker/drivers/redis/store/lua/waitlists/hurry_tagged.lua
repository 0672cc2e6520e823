-- Hurries a page of the jobs that have any of some tags, which they lose. Returns 1 if it was full.
-- ARGV: the channels' prefix, the most jobs, then the tags

local most, names = tonumber(ARGV[2]), {}
for i = 3, #ARGV do
  local prefix = ARGV[i] .. ' '
  for _, member in ipairs(tags.first(prefix, most - #names)) do
    names[#names + 1] = string.sub(member, #prefix + 1)
  end
  if #names == most then break end
end
if #names == 0 then return 0 end
even_if_full()
hurry(names)
commit(ARGV[1])
return #names == most and 1 or 0
