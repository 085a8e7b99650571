-- What each row held when Redis last came back from a restart or a failover; see resume.lua.
--
-- Redis may then have lost its latest writes. A backup from that time has them, and the row has
-- what came afterwards. Their common part is the row's base, which is kept at its first change.
-- A row that has changed and has no base is simply merged by the higher count.

local RESTARTS, RESTART_KEPT = RECORD .. 'restarts', 7 * 86400 * 1000000

local function restarts_after(time)
  local after = string.format('(%d', max(time, now - RESTART_KEPT))
  return call('ZRANGEBYSCORE', RESTARTS, after, '+inf', 'WITHSCORES')
end

local function keep_base(family, ends, key)
  if restarted_at < now - RESTART_KEPT then return end
  local ledger, row, owner = ledger_of(family, ends), read_row(family, ends, key), owner_of(key)
  if not row and owner and is_full(ledger, owner) then return end
  local _, stamp, used = unpack_state('<ddd', row or pack('<ddd', 0, 0, 0))
  local restarts, subject = restarts_after(math.abs(stamp)), subject_of(key)
  for index = 1, #restarts, 2 do
    local bases = ledger .. ':base:' .. restarts[index]
    local total = max(0, used + (call('HGET', ledger .. ':extra', subject) or 0))
    call('HSETNX', bases, subject, string.format('%d', total))
    call('PEXPIREAT', bases, deadline(restarts[index + 1] + RESTART_KEPT - now))
  end
end

function exports.before_change(family, key, before, after)
  local ends = open_period(before) or open_period(after)
  if ends then keep_base(family, ends, key) end
end

-- The restart in which Redis lost what was written at this time, if there is one.
local function restart_that_lost(time)
  local start = restarts_after(time)[1]
  return start and tonumber(start) < time and start
end

-- The units of a backup's row that the restart lost. They count as restored from here on.
local function take_lost(restart, family, ends, key, total)
  local bases = ledger_of(family, ends) .. ':base:' .. restart
  local lost = total - (call('HGET', bases, subject_of(key)) or total)
  if lost > 0 then call('HSET', bases, subject_of(key), string.format('%d', total)) end
  return max(0, lost)
end
