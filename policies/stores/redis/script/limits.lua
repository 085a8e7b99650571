-- The operations on one bucket. memory.py does the same for one process.
-- A rule names its `field` in the subject's hash, or else has a key to itself.

-- How far the rule's clock is ahead of the wall clock.
local function skew_of(rule)
  return (rule.boundaries or rule.algorithm == 'slots') and 0 or skew
end

local function step_of(rule)
  local room = rule.cost and rule.ceiling - max(rule.cost, rule.least) or math.huge
  return algorithms[rule.algorithm](rule, room, now + skew_of(rule))
end

-- What the rule's step takes.
local function state_of(rule, key)
  if not rule.field then return key end
  return call('HGET', key, rule.field) or FRESH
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
    local state = state_of(rule, key)
    local _, remaining, reset, change, ttl = step(state, tonumber(units), charged_at + skew_of(rule))
    if rule.field then save_state(key, rule.field, change, ttl) else change() end
    answer(0, remaining, reset)
  end
end

function operations.reset(operation)
  local field = operation.rule.field
  return function()
    if field then call('HDEL', own_key(1), field) else call('UNLINK', own_key(1)) end
  end
end
