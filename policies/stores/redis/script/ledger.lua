-- The record of verified clients' quotas. quota_file.py keeps the same for one process.
--
-- A quota is counted in its subject's hash, which expires. Each
-- change is copied to a ledger: a hash for one family and one period's end, which has no expiry.
-- A row there is the quota's state followed by its terms. LEDGER:extra has the units that count
-- only in the record. A quota with no terms has those in a field of its subject's hash.

local STATE_SIZE, SMALL_STEP = 24, 60 * 1000000 -- see ledger.py
local SUBJECTS = string.sub(KEYS[1], 1, -#'fleet:clock' - 1)
local RECORD = string.sub(SUBJECTS, 1, -#'v1:' - 1) .. 'v2:'

local function subject_of(key)
  return string.sub(key, #SUBJECTS + 1)
end

local function ledger_of(family, ends)
  return string.format('%sledger:%s:%d', RECORD, family, ends)
end

-- The twin of row_bound.py. LEDGER:rows counts each client's compound subjects. Past the bound they
-- get no row, and the record has their units in the client's "(other)" row.
local MAX_ROWS, OTHER = 10000, '|(other)'

-- Nothing, unless the key is a compound subject's.
local function owner_of(key)
  if not string.find(key, '|', #SUBJECTS, true) or string.sub(key, -#OTHER) == OTHER then return end
  local subject = subject_of(key)
  return string.match('|' .. subject, '|(@[^|/]*)') or string.match(subject, '[^|/]*')
end

local function is_full(ledger, owner)
  return tonumber(call('HGET', ledger .. ':rows', owner) or 0) >= MAX_ROWS
end

-- A full count never falls, so no subject is in both places.
local function count_row(ledger, owner, change)
  if not owner or is_full(ledger, owner) then return end
  if call('HINCRBY', ledger .. ':rows', owner, change) <= 0 then
    call('HDEL', ledger .. ':rows', owner)
  end
end

local open_ledgers -- each one's name and end, read when first needed

local function list_ledger(ledger, ends)
  if call('ZADD', RECORD .. 'ledgers', ends, ledger) == 1 then
    open_ledgers = nil
    -- The call's own id. The sender's alone would give an emptied store the id that it had.
    call('HSETNX', RECORD .. 'origins', 'self', string.match(KEYS[2], '[^:]*$') .. '.' .. ARGV[2])
    call('PERSIST', RECORD .. 'origins')
    call('HSETNX', RECORD .. 'marks', 'settled', now)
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

-- Deletes the row if it holds nothing, and returns whether it did.
local function drop_if_empty(ledger, ends, key, row)
  local used = unpack_state('<d', row, 17)
  if used > 0 and ends > now then return false end
  local subject = subject_of(key)
  if used + (call('HGET', ledger .. ':extra', subject) or 0) ~= 0 then return false end
  call('HDEL', ledger .. ':extra', subject)
  call('HDEL', ledger, subject)
  count_row(ledger, owner_of(key), -1)
  return true
end

local function save_rows()
  for family, by_end in pairs(unsaved) do
    for ends, rows in pairs(by_end) do
      local ledger, writes, count = ledger_of(family, ends), {}, 0
      for key, row in pairs(rows) do
        if not drop_if_empty(ledger, ends, key, row) then
          writes[count + 1], writes[count + 2], count = subject_of(key), row, count + 2
        end
      end
      if count > 0 and call('HSET', ledger, unpack(writes)) > 0 then list_ledger(ledger, ends) end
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

-- Returns whether the subject has a row, or may get one. If not, these units go to "(other)".
local function claim_row(family, terms, key, ends, units)
  local owner = owner_of(key)
  if not owner or read_row(family, ends, key) then return true end
  local ledger = ledger_of(family, ends)
  if not is_full(ledger, owner) then
    count_row(ledger, owner, 1)
    return true
  end
  rows_of(family, ends)[SUBJECTS .. owner .. OTHER] = pack('<ddd', ends, now, 0) .. terms
  call('HINCRBY', ledger .. ':extra', owner .. OTHER, string.format('%d', units))
  return false
end

local function record(family, terms, key, before, after)
  local ends, ended, used, used_before, _ = nil, nil, 0, 0, nil
  if after ~= FRESH then ends, _, used = unpack_state('<ddd', after) end
  if before ~= FRESH then ended, _, used_before = unpack_state('<ddd', before) end
  if ends and claim_row(family, terms, key, ends, used - (ended == ends and used_before or 0)) then
    rows_of(family, ends)[key] = after .. terms
  end
  if ended and ended ~= ends and ended > now then -- it was emptied, or its end has moved
    if claim_row(family, terms, key, ended, -used_before) then
      rows_of(family, ended)[key] = pack('<ddd', ended, now, 0) .. terms
    end
  end
end

-- Whether a state or a row is of a period that has not begun, since the clock has stepped back.
local function is_ahead(rule, ends, stamp)
  if stamp <= now + SMALL_STEP or not rule.boundaries then return false end
  -- A gateway that has yet to hear of the step still sends the later period's boundaries.
  local start = rule.boundaries[1]
  return ends > (start > now and not rule.keeps_end and start or rule.latest_end)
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
local function present_state(rule, key, stored, may_have_row)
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
