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
