-- The operations on one bucket. memory.py does the same for one process.

-- What the rule's step takes.
local function state_of(rule, key)
  if not rule.field then return key end
  if rule.boundaries then return quota_state(rule, key) end
  return call('HGET', key, rule.field) or FRESH
end

-- The end of a recorded quota's period, if that is over. Where the billing day is not known, the
-- period ends between `earliest` and `latest`: as the subject's row says, or else at `usual`.
local function closed_end(family, key, earliest, latest, usual)
  if earliest > now then return nil end
  local ends = usual
  for _, each in ipairs(earliest < latest and ledger_ends(family, earliest, latest) or {}) do
    if read_row(family, each, key) then
      ends = each
      break
    end
  end
  return ends <= now and ends
end

local function record_adjustment(rule, key, before, after, units)
  record(rule.field, rule.terms, key, before, after)
  local ended, used_before = open_period(before)
  local ends, used = open_period(after)
  local rest = units + used_before - used
  if rest ~= 0 then
    local boundaries = rule.boundaries
    ends = ends or ended or boundaries[boundaries[2] > now and 2 or 3]
    amend(rule.field, rule.terms, key, ends, rest)
  end
end

function operations.peek(operation)
  return function()
    for index, rule in ipairs(operation.rules) do
      local wait, remaining, reset = step_of(rule)(state_of(rule, own_key(index)))
      answer(3 * index - 3, wait, remaining, reset)
    end
  end
end

-- The ticket holds the units to add or give back, when they were charged, and for a recorded quota
-- the three ends that `closed_end` takes.
function operations.adjust(operation)
  local rule, step = operation.rule, step_of(operation.rule)
  return function(ticket)
    local key, units, charged_at, earliest, latest, usual = own_key(1), unpack(cjson.decode(ticket))
    local ended = rule.terms and closed_end(rule.field, key, earliest, latest, usual)
    if ended then
      amend(rule.field, rule.terms, key, ended, units)
      return answer(0, 0, 0)
    end
    local state = state_of(rule, key)
    local _, remaining, reset, change, ttl = step(state, units, charged_at + skew_of(rule))
    if rule.terms then record_adjustment(rule, key, state, change, units) end
    if rule.field then save_state(key, rule.field, change, ttl) else change() end
    answer(0, remaining, reset)
  end
end

-- Adjusts a bucket of a batch, unless the batch's hash says that this has been done. The ticket is
-- the number of the bucket's window, and then as above.
function operations.adjust_once(operation)
  local adjust = operations.adjust(operation)
  return function(ticket)
    local done, window, adjustment = own_key(2), string.match(ticket, '(%d+ )(.*)')
    if call('HEXISTS', done, 'all') == 1 then return answer(0, 0, 0) end
    if call('HSETNX', done, window .. subject_of(own_key(1)), '') == 0 then return answer(0, 0, 0) end
    call('PEXPIREAT', done, deadline(operation.kept))
    adjust(adjustment)
  end
end

function operations.finish_batch(operation)
  return function()
    call('UNLINK', own_key(1))
    call('HSET', own_key(1), 'all', '')
    call('PEXPIREAT', own_key(1), deadline(operation.kept))
  end
end

function operations.reset(operation)
  local field = operation.rule.field
  return function()
    if operation.rule.boundaries then return reset_quota(operation.rule, own_key(1)) end
    if field then call('HDEL', own_key(1), field) else call('UNLINK', own_key(1)) end
  end
end
