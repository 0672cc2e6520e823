-- Keys whose changes are gathered, and written with one command for each kind. A command costs far
-- more than an argument does, and a script changes the same counts and lines for many jobs.

local function in_parts(command, key, words, on_reply)
  for first = 1, #words, 2000 do
    local reply = redis.call(command, key, unpack(words, first, math.min(first + 1999, #words)))
    if on_reply then on_reply(reply, first - 1) end
  end
end

local function as_is(value) return value end

-- A hash whose values are MessagePack, unless it is `raw`. After changing a value, `set` it.
local function cached_hash(key, raw)
  local pack, read = raw and as_is or cmsgpack.pack, raw and as_is or cmsgpack.unpack
  local hash, values, changed = {}, {}, {}  -- a value is false if it is known to be missing

  function hash.load(fields)
    local missing = {}
    for i = 1, #fields do
      if values[fields[i]] == nil then missing[#missing + 1] = fields[i] end
    end
    in_parts('HMGET', key, missing, function(found, skipped)
      for i = 1, #found do values[missing[skipped + i]] = found[i] and read(found[i]) end
    end)
  end

  function hash.get(field)
    if values[field] == nil then
      local found = redis.call('HGET', key, field)
      values[field] = found and read(found)
    end
    return values[field] or nil
  end

  function hash.set(field, value) values[field], changed[field] = value or false, true end

  function hash.flush()
    local kept, gone, size = {}, {}, 0
    for field in pairs(changed) do
      if values[field] then
        kept[size + 1], kept[size + 2], size = field, pack(values[field]), size + 2
      else
        gone[#gone + 1] = field
      end
    end
    in_parts('HSET', key, kept)
    in_parts('HDEL', key, gone)
  end

  return hash
end

-- A sorted set whose scores are all 0, so that its members are in the order of their bytes.
local function cached_index(key)
  local index, changes = {}, {}

  function index.add(member) changes[member] = true end
  function index.remove(member) changes[member] = false end

  function index.flush()
    if next(changes) == nil then return end
    local added, removed, size = {}, {}, 0
    for member, is_added in pairs(changes) do
      if is_added then
        added[size + 1], added[size + 2], size = '0', member, size + 2
      else
        removed[#removed + 1] = member
      end
    end
    in_parts('ZADD', key, added)
    in_parts('ZREM', key, removed)
    changes = {}
  end

  -- These three see the members as they were at the last flush. `from` and `to` are prefixes.
  function index.between(from, to, most)
    return redis.call('ZRANGE', key, '[' .. from, '(' .. to .. '\255', 'BYLEX', 'LIMIT', '0', most)
  end
  function index.first(prefix, most) return index.between(prefix, prefix, most) end
  function index.last(prefix, skip, most)
    return redis.call(
      'ZRANGE', key, '(' .. prefix .. '\255', '[' .. prefix, 'BYLEX', 'REV', 'LIMIT', skip, most)
  end

  return index
end
