-- Stored changes. `records` maps an id to its record. `timed` and `automatic` hold the ids that
-- will be swept, by when. `journal` is a stream of the latest writes, which gateways follow.
-- `lifted` holds the versions that were removed or replaced, by when.
local records, timed, automatic, journal, lifted = unpack(KEYS)

-- A reader that falls further behind than this reads all the records again.
local JOURNAL_LENGTH = 10000

local time = redis.call('TIME')
local now = time[1] * 1000000 + time[2]
local now_text = string.format('%d', now)

local function write(id, record, index, kept_until)
  redis.call('ZREM', timed, id)
  redis.call('ZREM', automatic, id)
  if record == '' then
    redis.call('HDEL', records, id)
  else
    redis.call('HSET', records, id, record)
    if index then redis.call('ZADD', index, kept_until, id) end
  end
  redis.call('XADD', journal, 'MAXLEN', '~', JOURNAL_LENGTH, '*', id, record)
end

local function remove(ids)
  for _, id in ipairs(ids) do write(id, '') end
  -- With the last change goes the last key that has no expiry.
  if redis.call('EXISTS', records) == 0 then redis.call('DEL', journal) end
  return #ids
end

local function note_lifted(version, kept_for)
  redis.call('ZREMRANGEBYSCORE', lifted, '-inf', string.format('%d', now - kept_for))
  redis.call('ZADD', lifted, now_text, version)
  redis.call('PEXPIRE', lifted, string.format('%d', kept_for / 1000))
end

local operations = {}

-- A cursor is the id of the last entry read. If that entry is gone, whether trimmed or lost in a
-- failover, then others may be too.
function operations.since(cursor, page)
  local entries = cursor ~= '' and redis.call('XRANGE', journal, cursor, '+', 'COUNT', page + 1)
  if entries and entries[1] and entries[1][1] == cursor then
    return {now, entries[#entries][1], entries}
  end
  local last = redis.call('XREVRANGE', journal, '+', '-', 'COUNT', 1)[1]
  return {now, last and last[1] or ''}
end

function operations.swap(capacity, encoded, lifted_kept_for)
  local swaps, found, added = cjson.decode(encoded), {}, 0
  for i, swap in ipairs(swaps) do
    local id, expected, record, index = unpack(swap)
    found[i] = redis.call('HGET', records, id) or ''
    if found[i] == '' and expected == '' and record ~= '' and index ~= 'automatic' then
      added = added + 1
    end
  end
  local manual = redis.call('HLEN', records) - redis.call('ZCARD', automatic)
  if added > 0 and manual + added > tonumber(capacity) then
    return redis.error_reply('FULL of changes')
  end
  local indexes = {timed = timed, automatic = automatic}
  for i, swap in ipairs(swaps) do
    local id, expected, record, index, kept_until, lifts = unpack(swap)
    if found[i] == expected and record ~= expected then
      write(id, record, indexes[index], kept_until)
      if lifts ~= '' then note_lifted(lifts, lifted_kept_for) end
    end
  end
  local excess = redis.call('HLEN', records) - capacity
  remove(excess > 0 and redis.call('ZRANGE', automatic, 0, excess - 1) or {})
  return found
end

-- Leaves one new entry, which repeats a record. Every reader then reads all the records again.
function operations.restart_journal()
  local any = redis.call('HRANDFIELD', records, 1, 'WITHVALUES')
  if any[1] then return redis.call('XADD', journal, 'MAXLEN', 1, '*', any[1], any[2]) end
  return redis.call('DEL', journal)
end

function operations.sweep(page)
  local swept = 0
  for _, index in ipairs({timed, automatic}) do
    local due = redis.call('ZRANGE', index, '-inf', now_text, 'BYSCORE', 'LIMIT', 0, page - swept)
    if #due > 0 then swept = swept + remove(due) end
  end
  return swept
end

return operations[ARGV[1]](unpack(ARGV, 2))
