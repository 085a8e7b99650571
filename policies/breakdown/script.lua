-- Breakdowns; model.py describes the operations. A row's name is "SUBJECT FAMILY END".
--
--   row:NAME   a hash of units by combination. "!ORIGIN COMBINATION" has what restores have added.
--   of:OWNER   a hash of a client's rows' names, and of "FAMILY END" with its count of combinations.
--   rows       all the names, by their periods' ends. As with the ledger, nothing has an expiry.
local call = redis.call
local rows, forgotten, marks = unpack(KEYS)
local base = string.sub(rows, 1, -#'rows' - 1)

local SENDER_KEPT_FOR_SECONDS = 86400
local DELETED_AT_ONCE = 200

local function parts_of(name)
  local subject, period = string.match(name, '(%S+) (.*)')
  return string.match('|' .. subject, '|(@[^|/]*)') or string.match(subject, '[^|/]*'), period
end

-- Returns whether the combination is stored, or now has room.
local function has_place(name, combination, most)
  if call('HEXISTS', base .. 'row:' .. name, combination) == 1 then return true end
  local owner, period = parts_of(name)
  local index = base .. 'of:' .. owner
  if tonumber(call('HGET', index, period) or 0) >= tonumber(most) then return false end
  call('HINCRBY', index, period, 1)
  if call('HSETNX', index, name, '') == 1 then
    call('ZADD', rows, string.match(period, '%d+$'), name)
  end
  return true
end

local function delete(name)
  local owner, period = parts_of(name)
  call('UNLINK', base .. 'row:' .. name)
  call('HDEL', base .. 'of:' .. owner, name, period)
  call('ZREM', rows, name)
end

local operations = {}

function operations.add(shares, most, sender, number, since)
  local sent = base .. 'sent:' .. sender
  if tonumber(call('GET', sent) or 0) >= tonumber(number) then return 0 end
  call('SET', sent, number, 'EX', SENDER_KEPT_FOR_SECONDS)
  local any_forgotten = call('EXISTS', forgotten) == 1
  for _, share in ipairs(cjson.decode(shares)) do
    local name, combination, units = unpack(share)
    local forgotten_at = any_forgotten and call('HGET', forgotten, redis.sha1hex((parts_of(name))))
    if tonumber(forgotten_at or 0) < tonumber(since) and has_place(name, combination, most) then
      call('HINCRBY', base .. 'row:' .. name, combination, units)
    end
  end
  return 1
end

function operations.merge(shares, most, origin)
  for _, share in ipairs(cjson.decode(shares)) do
    local name, combination, theirs = unpack(share)
    if has_place(name, combination, most) then
      local key, restored, unseen = base .. 'row:' .. name, '!' .. origin .. ' ' .. combination, 0
      if origin ~= '' then unseen = math.max(0, theirs - (call('HGET', key, restored) or 0)) end
      local units = math.max((call('HGET', key, combination) or 0) + unseen, tonumber(theirs))
      call('HSET', key, combination, string.format('%d', units))
      if unseen > 0 then call('HSET', key, restored, theirs) end
    end
  end
  return 1
end

-- Answers in JSON, which the gateway parses much faster than a long reply.
function operations.read(names, enough)
  local found, size = {}, 0
  for index, name in ipairs(cjson.decode(names)) do
    found[index] = call('HGETALL', base .. 'row:' .. name)
    size = size + #found[index] / 2
    if size >= tonumber(enough) then break end
  end
  return cjson.encode(found)
end

-- It follows the ledger's settled time, so a clock that jumps ahead deletes nothing.
function operations.sweep(now, kept)
  local oldest = math.min(tonumber(now), tonumber(call('HGET', marks, 'settled') or 0)) - kept
  local names = call('ZRANGEBYSCORE', rows, 0, oldest, 'LIMIT', 0, DELETED_AT_ONCE)
  for _, name in ipairs(names) do delete(name) end
  return #names
end

-- Answers the cursor to go on from.
function operations.forget(owner, cursor)
  local page = call('HSCAN', base .. 'of:' .. owner, cursor, 'COUNT', DELETED_AT_ONCE)
  for index = 1, #page[2], 2 do
    if page[2][index + 1] == '' then delete(page[2][index]) end
  end
  return page[1]
end

return operations[ARGV[1]](unpack(ARGV, 2))
