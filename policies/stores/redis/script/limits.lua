-- The operations on one bucket. memory.py does the same for one process.

-- What the rule's step takes.
local function state_of(rule, key)
  if not rule.field then return key end
  if rule.boundaries then return quota_state(rule.field, key) end
  return call('HGET', key, rule.field) or FRESH
end

-- The end of a recorded quota's period that held `time`, if that period is over.
local function closed_end(rule, time)
  if not rule.terms or rule.keeps_end then return nil end
  for _, boundary in ipairs(rule.boundaries) do
    if boundary > time then return boundary <= now and boundary end
  end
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

-- The ticket holds the units to add or give back, and when they were charged.
function operations.adjust(operation)
  local rule, step = operation.rule, step_of(operation.rule)
  return function(ticket)
    local key, units, charged_at = own_key(1), string.match(ticket, '(%S+) (%S+)')
    units, charged_at = tonumber(units), tonumber(charged_at)
    local ended = closed_end(rule, charged_at)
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

function operations.reset(operation)
  local field = operation.rule.field
  return function()
    if operation.rule.boundaries then return reset_quota(field, own_key(1)) end
    if field then call('HDEL', own_key(1), field) else call('UNLINK', own_key(1)) end
  end
end
