-- Changes to the record other than a request's own charge: corrections, resets and restores.

local function quota_state(rule, key)
  return find_state(rule, key, call('HGET', key, rule.field), true)
end

local final -- no row of a period that ended by then may change; read when first needed

local function is_final(ends)
  final = final or tonumber(call('HGET', RECORD .. 'marks', 'final') or 0)
  return ends <= final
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
  keep_base(family, ends, key)
  if not claim_row(family, terms, key, ends, units) then return end
  local row = read_row(family, ends, key) or pack('<ddd', ends, now, 0) .. terms
  local _, stamp, used = unpack_state('<ddd', row)
  local counted = ends <= now and max(units, -used) or 0
  rows_of(family, ends)[key] = pack('<ddd', ends, stamp, used + counted) .. terms_in(row)
  add_extra(family, terms, key, ends, units - counted)
end

-- Units of a period that is final go to the first that is not.
local function add_late(rule, key, units)
  local family, terms, _, ends = rule.field, rule.terms, period_of(rule, key, max(now, final))
  if not claim_row(family, terms, key, ends, 0) then key = SUBJECTS .. owner_of(key) .. OTHER end
  rows_of(family, ends)[key] = read_row(family, ends, key) or pack('<ddd', ends, now, 0) .. terms
  call('HINCRBY', ledger_of(family, ends) .. ':late', subject_of(key), string.format('%d', units))
end

-- Returns whether the change is to a period that is final.
function exports.record_late(rule, key, before, after)
  local ended, used_before = open_period(before)
  local ends, used = open_period(after)
  if not ((ends or ended) and is_final(ends or ended)) then return false end
  add_late(rule, key, used - used_before)
  return true
end

-- Returns the state, and the rule that holds in its period.
function exports.peek(rule, key)
  local state = quota_state(rule, key)
  return state, rule.day and present_rule(rule, key, state, true) or rule
end

-- Returns what remains, and the reset; or zeros, if the units are of an earlier period.
function exports.adjust(rule, key, units, charged_at)
  local family, terms, boundaries = rule.field, rule.terms, rule.boundaries
  local before, own, ends = quota_state(rule, key), rule, boundaries[2]
  local is_plain = before ~= FRESH and rule.day ~= 0 and is_usual(rule, before)
  if terms and not (is_plain and charged_at >= boundaries[1] and now < ends) then
    ends = select(2, period_of(rule, key, min(charged_at, now), (open_period(before))))
    own = rule.day and present_rule(rule, key, before) or rule
  end
  if terms and (ends <= now or skew > 0) and is_final(ends) then
    add_late(rule, key, units)
    return 0, 0
  elseif terms and ends <= now then
    amend(family, terms, key, ends, units)
    return 0, 0
  end
  local step = algorithms.fixed_window(own, math.huge, now)
  local _, remaining, reset, after, ttl = step(before, units, charged_at)
  if terms then
    exports.before_change(family, key, before, after)
    record(family, terms, key, before, after)
    local rest = units + select(2, open_period(before)) - select(2, open_period(after))
    if rest ~= 0 then amend(family, terms, key, ends, rest) end
  end
  save_state(key, family, after, ttl)
  return remaining, reset
end

function exports.reset(rule, key)
  local family, state = rule.field, quota_state(rule, key)
  local ends, used = open_period(state)
  if ends and not is_final(ends) then
    local terms = terms_in(read_row(family, ends, key))
    if terms then keep_base(family, ends, key) end
    add_extra(family, terms, key, ends, used)
    if terms then record(family, terms, key, state, FRESH) end
  end
  call('HDEL', key, family)
end

-- The twin of `merged` in ledger.py.
local function merge(key, family, ends, their_used, their_total, terms, unseen, their_late, restart)
  local open_end, used = nil, 0
  if ends > now then open_end, used = open_period(quota_state({ field = family }, key)) end
  ends = open_end or ends
  local row = read_row(family, ends, key)
  if row and ends <= now then used = select(3, unpack_state('<ddd', row)) end
  terms = terms_in(row) or terms ~= '' and terms
  if not terms and ends <= now then return end
  if terms then keep_base(family, ends, key) end
  if restart then unseen = take_lost(restart, family, ends, key, their_total) end
  -- A restored row is kept even past the bound, and takes over the units that "(other)" had for it.
  if terms then claim_row(family, terms, key, ends, -used) end

  local extra = add_extra(family, terms, key, ends, 0)
  local total = max(max(0, used + extra) + unseen, their_total)
  used = max(used + min(unseen, their_used), their_used)
  add_extra(family, terms, key, ends, total - used - extra)
  local late = ledger_of(family, ends) .. ':late'
  local our_late = their_late ~= 0 and call('HGET', late, subject_of(key)) or 0
  if math.abs(their_late) > math.abs(our_late) then
    call('HSET', late, subject_of(key), string.format('%d', their_late))
  end
  -- Its next charge looks at the account, which may have been restored too.
  local state = pack('<ddd', ends, terms and -now or now, used)
  if terms then rows_of(family, ends)[key] = state .. terms end
  if ends > now and used > 0 then save_state(key, family, state, ends - now) end
end

-- The ticket is an entry, without its subject.
function operations.merge(operation)
  local restart = restart_that_lost(operation.saved_at)
  return function(ticket)
    local key, family, ends, used, total, terms, late = own_key(1), unpack(cjson.decode(ticket))
    local unseen = 0
    if operation.origin ~= '' then
      local ledger, field = ledger_of(family, ends), operation.origin .. ' ' .. subject_of(key)
      unseen = max(0, total - (call('HGET', ledger .. ':restored', field) or 0))
      if unseen > 0 then
        call('HSET', ledger .. ':restored', field, total)
        list_ledger(ledger, ends)
      end
    end
    merge(key, family, ends, used, total, terms, unseen, late, restart)
  end
end

-- Moves a row that was filed while the clock was ahead. The ticket has the family, the row's end,
-- and the present period's.
function operations.refile()
  return function(ticket)
    local key, family, ends, present_end = own_key(1), unpack(cjson.decode(ticket))
    local row = read_row(family, ends, key)
    if not row or is_final(present_end) then return end
    local used, terms = select(3, unpack_state('<ddd', row)), terms_in(row)
    local extra = add_extra(family, terms, key, ends, 0)
    add_extra(family, terms, key, ends, -extra)
    rows_of(family, ends)[key] = pack('<ddd', ends, now, 0) .. terms
    if open_period(call('HGET', key, family)) == ends then call('HDEL', key, family) end
    local total = max(0, used + extra)
    local late = ledger_of(family, ends) .. ':late'
    local units = tonumber(call('HGET', late, subject_of(key)) or 0)
    call('HDEL', late, subject_of(key))
    merge(key, family, present_end, used, total, terms, total, units)
  end
end

-- Answers the settled time; see ledger.py. However many gateways ask, it gains once a minute.
function operations.sweep(operation)
  return function()
    local list, lists, marks = RECORD .. 'ledgers', RECORD .. 'lists', RECORD .. 'marks'
    if call('EXISTS', list, lists) == 0 then return answer(0, now) end
    local settled, swept = unpack(call('HMGET', marks, 'settled', 'swept'))
    settled = tonumber(settled or now)
    if not swept or math.abs(now - swept) >= 50 * 1000000 then
      settled = max(settled, min(now, settled + operation.settles_by))
      call('HSET', marks, 'settled', settled, 'swept', now)
    end
    local oldest = min(now, settled) - operation.kept
    for _, ledger in ipairs(call('ZRANGEBYSCORE', list, 0, oldest, 'LIMIT', 0, 64)) do
      call('UNLINK', ledger, ledger .. ':extra', ledger .. ':restored', ledger .. ':rows')
      call('UNLINK', ledger .. ':late', ledger .. ':reserved')
      call('ZREM', list, ledger)
    end
    local lapsed = call('ZRANGEBYSCORE', lists, 0, oldest, 'LIMIT', 0, 1000)
    if lapsed[1] then
      call('UNLINK', unpack(lapsed))
      call('ZREM', lists, unpack(lapsed))
    end
    answer(0, max(settled, tonumber(call('HGET', marks, 'final') or 0)))
  end
end
