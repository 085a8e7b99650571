-- Changes to the record other than a request's own charge: corrections, resets and restores.

local function quota_state(rule, key)
  return present_state(rule, key, call('HGET', key, rule.field), true)
end

-- The ends of a family's ledgers between these times, earliest first.
local function ledger_ends(family, from, to)
  local listed, ends = call('ZRANGEBYSCORE', RECORD .. 'ledgers', from, to, 'WITHSCORES'), {}
  for index = 1, #listed, 2 do
    local each = tonumber(listed[index + 1])
    if listed[index] == ledger_of(family, each) then ends[#ends + 1] = each end
  end
  return ends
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
  if not claim_row(family, terms, key, ends, units) then return end
  rows_of(family, ends)[key] = read_row(family, ends, key) or pack('<ddd', ends, now, 0) .. terms
  add_extra(family, terms, key, ends, units)
end

local function reset_quota(rule, key)
  local family, state = rule.field, quota_state(rule, key)
  local ends, used = open_period(state)
  if ends then
    local terms = terms_in(read_row(family, ends, key))
    add_extra(family, terms, key, ends, used)
    if terms then record(family, terms, key, state, FRESH) end
  end
  call('HDEL', key, family)
end

-- The twin of `merged` in ledger.py.
local function merge(key, family, ends, their_used, their_total, terms, unseen)
  local open_end, used = nil, 0
  if ends > now then open_end, used = open_period(quota_state({ field = family }, key)) end
  ends = open_end or ends
  local row = read_row(family, ends, key)
  if row and ends <= now then used = select(3, unpack_state('<ddd', row)) end
  terms = terms_in(row) or terms ~= '' and terms
  if not terms and ends <= now then return end
  -- A restored row is kept even past the bound, and takes over the units that "(other)" had for it.
  if terms then claim_row(family, terms, key, ends, -used) end

  local extra = add_extra(family, terms, key, ends, 0)
  local total = max(max(0, used + extra) + unseen, their_total)
  used = max(used + min(unseen, their_used), their_used)
  add_extra(family, terms, key, ends, total - used - extra)
  local state = pack('<ddd', ends, now, used)
  if terms then rows_of(family, ends)[key] = state .. terms end
  if ends > now and used > 0 then save_state(key, family, state, ends - now) end
end

-- The ticket is an entry, without its subject.
function operations.merge(operation)
  return function(ticket)
    local key, family, ends, used, total, terms = own_key(1), unpack(cjson.decode(ticket))
    local unseen = 0
    if operation.origin ~= '' then
      local ledger, field = ledger_of(family, ends), operation.origin .. ' ' .. subject_of(key)
      unseen = max(0, total - (call('HGET', ledger .. ':restored', field) or 0))
      if unseen > 0 then
        call('HSET', ledger .. ':restored', field, total)
        list_ledger(ledger, ends)
      end
    end
    merge(key, family, ends, used, total, terms, unseen)
  end
end

-- Moves a row that was filed while the clock was ahead. The ticket has the family, the row's end,
-- and the present period's.
function operations.refile()
  return function(ticket)
    local key, family, ends, present_end = own_key(1), unpack(cjson.decode(ticket))
    local row = read_row(family, ends, key)
    if not row then return end
    local used, terms = select(3, unpack_state('<ddd', row)), terms_in(row)
    local extra = add_extra(family, terms, key, ends, 0)
    add_extra(family, terms, key, ends, -extra)
    rows_of(family, ends)[key] = pack('<ddd', ends, now, 0) .. terms
    if open_period(call('HGET', key, family)) == ends then call('HDEL', key, family) end
    local total = max(0, used + extra)
    merge(key, family, present_end, used, total, terms, total)
  end
end

-- Answers the settled time; see ledger.py. However many gateways ask, it gains once a minute.
function operations.sweep(operation)
  return function()
    local list, marks = RECORD .. 'ledgers', RECORD .. 'marks'
    if call('EXISTS', list) == 0 then return answer(0, now) end
    local settled, swept = unpack(call('HMGET', marks, 'settled', 'swept'))
    settled = tonumber(settled or now)
    if not swept or math.abs(now - swept) >= 50 * 1000000 then
      settled = max(settled, min(now, settled + operation.settles_by))
      call('HSET', marks, 'settled', settled, 'swept', now)
    end
    local oldest = min(now, settled) - operation.kept
    for _, ledger in ipairs(call('ZRANGEBYSCORE', list, 0, oldest, 'LIMIT', 0, 64)) do
      call('UNLINK', ledger, ledger .. ':extra', ledger .. ':restored', ledger .. ':rows')
      call('ZREM', list, ledger)
    end
    answer(0, settled)
  end
end

function operations.note(operation)
  return function(text) call('SET', own_key(1), text, 'PXAT', deadline(operation.kept)) end
end
