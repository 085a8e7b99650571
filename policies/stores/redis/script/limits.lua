-- The operations on one bucket. memory.py does the same for one process.
-- A rule names its `field` in the subject's hash, or else has a key to itself.

local function step_of(rule)
  local room = rule.cost and rule.capacity - rule.cost or math.huge
  return algorithms[rule.algorithm](rule, room, now)
end

-- What the rule's step takes.
local function state_of(rule, key)
  if not rule.field then return key end
  return call('HGET', key, rule.field) or FRESH
end

function operations.peek(operation)
  return function()
    for _, rule in ipairs(operation.rules) do
      local wait, remaining, reset = step_of(rule)(state_of(rule, next_key()))
      answer(wait, remaining, reset)
    end
  end
end

-- The ticket holds the units to add or give back, and when they were charged.
function operations.correct(operation)
  local rule, step = operation.rule, step_of(operation.rule)
  return function()
    local key, units, charged_at = next_key(), string.match(next_ticket(), '(%S+) (%S+)')
    local _, _, _, change, expiry = step(state_of(rule, key), tonumber(units), tonumber(charged_at))
    if rule.field then save_state(key, rule.field, change, expiry) else change() end
  end
end

function operations.reset(operation)
  local field = operation.rule.field
  return function()
    if field then call('HDEL', next_key(), field) else call('UNLINK', next_key()) end
  end
end
