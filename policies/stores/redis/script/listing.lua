#!lua flags=allow-oom
-- A script of its own, since it answers with text. It reads one page of what ledger.lua keeps.
-- It answers the next cursor, and then each entry's family, subject, state, extra, terms and late,
-- and what open reservations are of its units.

local call, STATE_SIZE = redis.call, 24
local MOST_BUCKETS = 1000 -- a larger hash is not a subject's
local MAX_ROWS = 10000
local subjects, ledgers, now, cursor, count = ARGV[1], ARGV[2], tonumber(ARGV[3]), ARGV[4], ARGV[5]
local family, entries = ARGV[6], {}
local final = tonumber(call('HGET', KEYS[2], 'final') or 0)

local function add(...)
  for _, value in ipairs({ ... }) do entries[#entries + 1] = value end
end

local function read_ledger(ledger)
  local page = call('HSCAN', ledger, cursor, 'COUNT', count)
  local any_extra = call('EXISTS', ledger .. ':extra') > 0
  local any_late = call('EXISTS', ledger .. ':late') > 0
  local any_reserved = call('EXISTS', ledger .. ':reserved') > 0
  for index = 1, #page[2], 2 do
    local subject, row = page[2][index], page[2][index + 1]
    local state, terms = string.sub(row, 1, STATE_SIZE), string.sub(row, STATE_SIZE + 1)
    local ends = struct.unpack('<d', state)
    -- The row is behind if a write to it failed, or if 0.1.0 counted after it.
    local live = ends > now and ends > final and call('HGET', subjects .. subject, family)
    if live and live ~= state and struct.unpack('<d', live) == ends then
      state = live
      call('HSET', ledger, subject, live .. terms)
    end
    local extra = any_extra and call('HGET', ledger .. ':extra', subject)
    local late = any_late and call('HGET', ledger .. ':late', subject)
    if extra or late or struct.unpack('<d', state, 17) > 0 then
      local reserved = any_reserved and call('HGET', ledger .. ':reserved', subject)
      add(family, subject, state, extra or 0, terms, late or 0, reserved or 0)
    else -- 0.2.0 kept empty rows
      call('HDEL', ledger, subject)
    end
  end
  return page[1]
end

-- Whether its client's "(other)" row has this subject's units.
local function is_folded(ledger, subject)
  if not string.find(subject, '|', 1, true) then return false end
  local owner = string.match('|' .. subject, '|(@[^|/]*)') or string.match(subject, '[^|/]*')
  return tonumber(call('HGET', ledger .. ':rows', owner) or 0) >= MAX_ROWS
end

local function read_subject(key)
  local fields, quotas = call('HGETALL', key), {}
  for index = 1, #fields, 2 do
    local name, plus = string.match(fields[index], '^(.*:quota%-%l+)(%+?)$')
    if name then
      local ends, _, units = struct.unpack('<ddd', fields[index + 1])
      if ends > now then
        quotas[name] = quotas[name] or { ends = ends, used = 0, extra = 0 }
        quotas[name][plus == '' and 'used' or 'extra'] = units
        if plus == '' then quotas[name].ends = ends end
      end
    end
  end
  local subject = string.sub(key, #subjects + 1)
  for name, quota in pairs(quotas) do
    local ledger = string.format('%s%s:%d', ledgers, name, quota.ends)
    if call('HEXISTS', ledger, subject) == 0 and not is_folded(ledger, subject) then
      add(name, subject, struct.pack('<ddd', quota.ends, 0, quota.used), quota.extra, '', 0)
      add(call('HGET', ledger .. ':reserved', subject) or 0)
    end
  end
end

-- The quotas that are in no ledger.
local function read_subjects()
  local page = call('SCAN', cursor, 'MATCH', subjects .. '*', 'COUNT', count, 'TYPE', 'hash')
  for _, key in ipairs(page[2]) do
    if call('HLEN', key) <= MOST_BUCKETS then read_subject(key) end
  end
  return page[1]
end

return { family ~= '' and read_ledger(KEYS[1]) or read_subjects(), entries }
