-- Much of a request's cost is finding its keys, so all of a subject's buckets are fields of one
-- hash, which lasts until the latest time that any of them has asked for.

local LONG_LAPSED = 3600 * 1000000

-- A busy subject's key never expires, and would keep the fields of every limit that ever was.
local function prune(key)
  local fields = call('HGETALL', key)
  for index = 1, #fields, 2 do
    if unpack_state('<d', fields[index + 1]) < now - LONG_LAPSED then
      call('HDEL', key, fields[index])
    end
  end
end

-- Follows a write. `added` is how many of its fields were new.
local function keep_for(key, ttl, added)
  local expiry = deadline(ttl)
  -- GT alone would take a new key, which has no expiry yet, for one that lasts for ever.
  if added > 0 and call('PEXPIREAT', key, expiry, 'NX') == 1 then return end
  call('PEXPIREAT', key, expiry, 'GT')
  if added > 0 then prune(key) end
end

local function save_state(key, field, state, ttl)
  if state == FRESH then return call('HDEL', key, field) end
  local added = call('HSET', key, field, state)
  if ttl > 0 then keep_for(key, ttl, added) end
end
