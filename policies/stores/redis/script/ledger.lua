-- The record of verified clients' quotas. quota_file.py keeps the same for one process.
--
-- A quota is counted in its subject's hash, which expires. Each change is copied to a ledger: a
-- hash for one family and one period's end, which has no expiry.
-- A row there is the quota's state followed by its terms. LEDGER:extra has the units that count
-- only in the record, and LEDGER:late those that came too late for an earlier period. A quota
-- with no terms has its extra units in a field of its subject's hash.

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

local function client_of(subject)
  return string.match('|' .. subject, '|(@[^|/]*)') or string.match(subject, '[^|/]*')
end

-- Nothing, unless the key is a compound subject's.
local function owner_of(key)
  if not string.find(key, '|', #SUBJECTS, true) or string.sub(key, -#OTHER) == OTHER then return end
  return client_of(subject_of(key))
end

local function is_full(ledger, owner)
  return tonumber(call('HGET', ledger .. ':rows', owner) or 0) >= MAX_ROWS
end

-- Once full, the count stays so, or a subject could be counted in its own row and in "(other)".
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
  if (call('HGET', ledger .. ':late', subject) or '0') ~= '0' then return false end
  call('HDEL', ledger .. ':late', subject)
  local period = string.sub(ledger, #RECORD + #'ledger:' + 1)
  call('ZREM', RECORD .. 'rows:' .. client_of(subject), period .. ' ' .. subject)
  call('HDEL', ledger .. ':extra', subject)
  call('HDEL', ledger, subject)
  count_row(ledger, owner_of(key), -1)
  return true
end

-- A client's own row is found from its name. Those of its keys and compound subjects are listed.
-- A list has no expiry, so that it cannot be evicted. RECORD.lists has each by its last period's end.
local function list_rows(family, ends, writes)
  for index = 1, #writes, 2 do
    local subject, kept = writes[index], 430 * 86400 * 1000000
    if string.find(subject, '[|/]') then
      local list = RECORD .. 'rows:' .. client_of(subject)
      if call('ZADD', list, ends, string.format('%s:%d %s', family, ends, subject)) == 1 then
        call('ZADD', RECORD .. 'lists', 'GT', ends, list)
        -- The sweep never comes to an active client's list.
        local oldest = math.min(now, tonumber(call('HGET', RECORD .. 'marks', 'settled') or 0)) - kept
        local lapsed = call('ZRANGEBYSCORE', list, 0, oldest, 'LIMIT', 0, 4)
        if lapsed[1] then call('ZREM', list, unpack(lapsed)) end
      end
    end
  end
end

function save_rows()
  for family, by_end in pairs(unsaved) do
    for ends, rows in pairs(by_end) do
      local ledger, writes, count = ledger_of(family, ends), {}, 0
      for key, row in pairs(rows) do
        if not drop_if_empty(ledger, ends, key, row) then
          writes[count + 1], writes[count + 2], count = subject_of(key), row, count + 2
        end
      end
      if count > 0 and call('HSET', ledger, unpack(writes)) > 0 then
        list_ledger(ledger, ends)
        list_rows(family, ends, writes)
      end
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

-- Whether the state is of the present period, and the rule holds there as it is.
local function is_usual(rule, state)
  local ends, stamp = unpack_state('<dd', state)
  if ends <= now or stamp < 0 or stamp > now + SMALL_STEP then return false end
  if not rule.day or ends == rule.boundaries[2] then return true end
  return rule.day == 0 and (ends - rule.boundaries[2]) % 86400e6 == 0 -- so its zone is the same
end
