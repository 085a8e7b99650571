-- The record of verified clients' quotas. quota_file.py keeps the same for one process.
--
-- A quota is counted in its subject's hash, which expires, and which older gateways share. Each
-- change is copied to a ledger: a hash for one family and one period's end, which has no expiry.
-- A row there is the quota's state followed by its terms. LEDGER:extra has the units that count
-- only in the record. A quota with no terms has those in a field of its subject's hash.

local STATE_SIZE = 24
local SUBJECTS = string.sub(KEYS[1], 1, -#'fleet:clock' - 1)
local RECORD = string.sub(SUBJECTS, 1, -#'v1:' - 1) .. 'v2:'

local function subject_of(key)
  return string.sub(key, #SUBJECTS + 1)
end

local function ledger_of(family, ends)
  return string.format('%sledger:%s:%d', RECORD, family, ends)
end

local open_ledgers -- each one's name and end, read when first needed

local function list_ledger(ledger, ends)
  if call('ZADD', RECORD .. 'ledgers', ends, ledger) == 1 then
    open_ledgers = nil
    call('HSETNX', RECORD .. 'origins', 'self', string.match(KEYS[2], '[^:]*$'))
    call('PERSIST', RECORD .. 'origins')
  end
end

-- Rows by family, end and key. They are written when the call ends, with one command a ledger.
local unsaved = {}

local function rows_of(family, ends)
  local by_end = unsaved[family] or {}
  local rows = by_end[ends] or {}
  unsaved[family], by_end[ends] = by_end, rows
  return rows
end

local function save_rows()
  for family, by_end in pairs(unsaved) do
    for ends, rows in pairs(by_end) do
      local ledger, writes, count = ledger_of(family, ends), {}, 0
      for key, row in pairs(rows) do
        writes[count + 1], writes[count + 2], count = subject_of(key), row, count + 2
      end
      if call('HSET', ledger, unpack(writes)) > 0 then list_ledger(ledger, ends) end
    end
  end
  unsaved = {}
end

local function read_row(family, ends, key)
  local rows = unsaved[family] and unsaved[family][ends]
  return rows and rows[key] or call('HGET', ledger_of(family, ends), subject_of(key))
end

-- The end and the units of a state or a row; nothing, if its period is over.
local function open_period(state)
  if not state or state == FRESH then return nil, 0 end
  local ends, _, used = unpack_state('<ddd', state)
  if ends > now then return ends, used end
  return nil, 0
end

local function record(family, terms, key, before, after)
  local ends = after ~= FRESH and unpack_state('<d', after)
  if ends then rows_of(family, ends)[key] = after .. terms end
  local ended = before ~= FRESH and unpack_state('<d', before)
  if ended and ended ~= ends and ended > now then -- it was emptied, or its end has moved
    rows_of(family, ended)[key] = pack('<ddd', ended, now, 0) .. terms
  end
end

-- The state of a quota that its subject's hash lacks. If Redis evicted it, it is put back.
local function recover(family, key)
  open_ledgers = open_ledgers
    or call('ZRANGEBYSCORE', RECORD .. 'ledgers', now + 1, '+inf', 'WITHSCORES')
  for index = 1, #open_ledgers, 2 do
    local ends = tonumber(open_ledgers[index + 1])
    local row = open_ledgers[index] == ledger_of(family, ends) and read_row(family, ends, key)
    if select(2, open_period(row)) > 0 then
      local state = string.sub(row, 1, STATE_SIZE)
      save_state(key, family, state, ends - now)
      return state
    end
  end
  return FRESH
end

local function quota_state(family, key)
  return call('HGET', key, family) or recover(family, key)
end

local function terms_in(row)
  return row and string.sub(row, STATE_SIZE + 1)
end

-- Returns the sum so far.
local function add_extra(family, terms, key, ends, units)
  if terms then
    local hash = ledger_of(family, ends) .. ':extra'
    if units == 0 then return tonumber(call('HGET', hash, subject_of(key)) or 0) end
    return call('HINCRBY', hash, subject_of(key), string.format('%d', units))
  end
  local ended, sum = open_period(call('HGET', key, family .. '+'))
  sum = (ended == ends and sum or 0) + units
  if units ~= 0 then save_state(key, family .. '+', pack('<ddd', ends, now, sum), ends - now) end
  return sum
end

-- Units of a period that has ended, or a refund of units that a reset took away.
local function amend(family, terms, key, ends, units)
  if not read_row(family, ends, key) then
    rows_of(family, ends)[key] = pack('<ddd', ends, now, 0) .. terms
  end
  add_extra(family, terms, key, ends, units)
end

local function reset_quota(family, key)
  local state = quota_state(family, key)
  local ends, used = open_period(state)
  if ends then
    local terms = terms_in(read_row(family, ends, key))
    add_extra(family, terms, key, ends, used)
    if terms then record(family, terms, key, state, FRESH) end
  end
  call('HDEL', key, family)
end

-- The twin of `merged` in ledger.py. The ticket is an entry, without its subject.
function operations.merge(operation)
  return function(ticket)
    local key, family, ends, their_used, their_total, terms = own_key(1), unpack(cjson.decode(ticket))
    local unseen = 0
    if operation.origin ~= '' then
      local ledger, field = ledger_of(family, ends), operation.origin .. ' ' .. subject_of(key)
      unseen = max(0, their_total - (call('HGET', ledger .. ':restored', field) or 0))
      if unseen > 0 then
        call('HSET', ledger .. ':restored', field, their_total)
        list_ledger(ledger, ends)
      end
    end

    local open_end, used = nil, 0
    if ends > now then open_end, used = open_period(quota_state(family, key)) end
    ends = open_end or ends
    local row = read_row(family, ends, key)
    if row and ends <= now then used = select(3, unpack_state('<ddd', row)) end
    terms = terms_in(row) or terms ~= '' and terms
    if not terms and ends <= now then return end

    local extra = add_extra(family, terms, key, ends, 0)
    local total = max(max(0, used + extra) + unseen, their_total)
    used = max(used + min(unseen, their_used), their_used)
    add_extra(family, terms, key, ends, total - used - extra)
    local state = pack('<ddd', ends, now, used)
    if terms then rows_of(family, ends)[key] = state .. terms end
    if ends > now and used > 0 then save_state(key, family, state, ends - now) end
  end
end

function operations.sweep(operation)
  return function()
    local list = RECORD .. 'ledgers'
    for _, ledger in ipairs(call('ZRANGEBYSCORE', list, 0, now - operation.kept, 'LIMIT', 0, 64)) do
      call('UNLINK', ledger, ledger .. ':extra', ledger .. ':restored')
      call('ZREM', list, ledger)
    end
  end
end

function operations.note(operation)
  return function(text) call('SET', own_key(1), text, 'PXAT', deadline(operation.kept)) end
end
