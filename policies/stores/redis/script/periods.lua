-- Finds a quota's period and its state there, where the subject's hash alone cannot tell.
-- A rule that follows its client's account has a `day`, which is 0 if only the account knows it.

local MOST_DAYS, CHANGE_KEPT_FOR = 16, 124 * 86400

local function seconds(time)
  return floor(time / 1000000)
end

-- The twin of `Account.period`. Returns the start, the end, and the length of a whole month.
local function period_by(days, rule, time)
  local cut, day = 0, days[1][2]
  for index = 2, #days do
    local at = days[index][1] * 1000000
    local boundary = at < cut and cut or select(2, period_at(rule, day, at))
    if boundary > time then break end
    cut, day = boundary, days[index][2]
  end
  local start, ends = period_at(rule, day, time)
  return max(start, cut), ends, ends - start
end

local function day_ending(rule, likely, ends)
  for each = 0, 31 do
    local day = each == 0 and max(likely, 1) or each
    if select(2, period_at(rule, day, ends - 1)) == ends then return day end
  end
end

local function change_day(days, at, day)
  if #days > 1 and days[#days][1] == at then days[#days] = nil end
  while #days > 1 and days[2][1] < seconds(now) - CHANGE_KEPT_FOR do
    table.remove(days, 1)
    days[1][1] = 0
  end
  if days[#days][2] ~= day and #days < MOST_DAYS then days[#days + 1] = { at, day } end
end

-- The twin of `Account.opening`. Returns as `period_by` does, and whether the day has changed.
local function period_of(rule, key, time, open_end, only_looks)
  if not rule.day then return period_at(rule, 1, time) end
  local name = RECORD .. 'account:' .. client_of(subject_of(key))
  local account = read_account(name)
  local days, wanted = account[DAYS], rule.day > 0 and rule.day or account[WANTED_DAY]
  local changed = #days == 0
  local adopted = changed and open_end and day_ending(rule, wanted, open_end)
  if adopted then days[1], account[OPENED] = { 0, adopted }, seconds(now) end
  local at, last = min(account[OPENED], seconds(now)), days[#days]
  if not last then
    days[1] = { 0, max(wanted, 1) }
  elseif wanted > 0 and wanted ~= last[2] and seconds(time) >= at and at >= last[1] then
    change_day(days, at, wanted)
    changed = true
  end
  local start, ends, whole = period_by(days, rule, time)
  if account[OPENED] * 1000000 < start then
    account[OPENED], changed = seconds(min(time, now)), true
  end
  if changed and not only_looks then write_account(name, account) end
  return start, ends, whole, #days > 1
end

-- The twin of `AccountTable.present_rule`.
local function present_rule(rule, key, state, only_looks)
  local time, open_end = now, open_period(state)
  if open_end then time = max(now, math.abs(unpack_state('<d', state, 9))) end
  local start, ends, whole, changed_day = period_of(rule, key, time, open_end, only_looks)
  local capacity, ceiling = rule.capacity, rule.ceiling
  local withheld = floor((capacity - (rule.granted or 0)) * (1 - (ends - start) / whole))
  if ceiling and withheld > 0 then
    ceiling = ceiling - withheld - floor((ceiling - capacity) * (withheld / capacity))
  end
  local own = { boundaries = { start, ends }, capacity = capacity - withheld, ceiling = ceiling }
  own.day, own.changed_day = false, changed_day
  return setmetatable(own, { __index = rule })
end

-- Whether a state or a row is of a period that has not begun, since the clock has stepped back.
local function is_ahead(rule, ends, stamp)
  if math.abs(stamp) <= now + SMALL_STEP or not rule.boundaries then return false end
  -- A gateway that has yet to hear of the step still sends the later period's boundaries.
  local start = rule.boundaries[1]
  return ends > (start > now and rule.day ~= 0 and start or rule.latest_end)
end

-- The present period's state, which the subject's hash lacks. If there is a row, it is put back.
local function recover(rule, key)
  open_ledgers = open_ledgers
    or call('ZRANGEBYSCORE', RECORD .. 'ledgers', now + 1, '+inf', 'WITHSCORES')
  for index = 1, #open_ledgers, 2 do
    local family, ends = rule.field, tonumber(open_ledgers[index + 1])
    local row = open_ledgers[index] == ledger_of(family, ends) and read_row(family, ends, key)
    if select(2, open_period(row)) > 0 and not is_ahead(rule, unpack_state('<dd', row)) then
      local state = string.sub(row, 1, STATE_SIZE)
      save_state(key, family, state, ends - now)
      return state
    end
  end
  return FRESH
end

-- A quota's state in the present period, given what its subject's hash holds.
local function find_state(rule, key, stored, may_have_row)
  if stored and stored ~= FRESH then
    local ends, stamp, used = unpack_state('<ddd', stored)
    if is_ahead(rule, ends, stamp) then
      if read_row(rule.field, ends, key) then return recover(rule, key) end
      -- Nothing else remembers these units, so they come back with the clock.
      local start, finish, next_finish = unpack(rule.boundaries)
      ends = start > now and start or finish > now and finish or next_finish
      stored = pack('<ddd', ends, now, used)
      save_state(key, rule.field, stored, ends - now)
    end
    if ends > now then return stored end
  end
  return may_have_row and recover(rule, key) or FRESH
end

function exports.open(rule, key, stored)
  local state = find_state(rule, key, stored, rule.terms)
  return state, rule.day and present_rule(rule, key, state)
end
