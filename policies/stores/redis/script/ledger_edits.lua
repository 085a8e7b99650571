-- Changes to the record other than a request's own charge: corrections, resets and restores.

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
