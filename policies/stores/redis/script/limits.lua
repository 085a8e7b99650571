-- The operations on one bucket. memory.py does the same for one process.
--
-- Much of a request's cost is finding its keys, so all of a subject's buckets are fields of one
-- hash, which lasts as long as the last of them needs. A rule with no `field` has a key to itself.

local function step_of(rule)
  local room = rule.cost and rule.capacity - rule.cost or math.huge
  return algorithms[rule.algorithm](rule, room, now)
end

local function read(key, field)
  return not field and key or call('HGET', key, field) or FRESH
end

local function keep_until(key, expiry)
  expiry = milliseconds(expiry)
  -- GT alone would take a new key, which has no expiry yet, for one that lasts for ever.
  if call('PEXPIREAT', key, expiry, 'NX') == 0 then call('PEXPIREAT', key, expiry, 'GT') end
end

local function save(key, field, change, expiry)
  if not field then return change and change() end
  if change == FRESH then return call('HDEL', key, field) end
  call('HSET', key, field, change)
  if expiry > 0 then keep_until(key, expiry) end
end

function operations.peek(operation)
  return function()
    for _, rule in ipairs(operation.rules) do
      local wait, remaining, reset = step_of(rule)(read(next_key(), rule.field))
      answer(wait, remaining, reset)
    end
  end
end

-- The ticket holds the units to add or give back, and when they were charged.
function operations.correct(operation)
  local step, field = step_of(operation.rule), operation.rule.field
  return function()
    local key, units, charged_at = next_key(), string.match(next_ticket(), '(%S+) (%S+)')
    save(key, field, select(4, step(read(key, field), tonumber(units), tonumber(charged_at))))
  end
end

function operations.reset(operation)
  local field = operation.rule.field
  return function()
    if field then call('HDEL', next_key(), field) else call('UNLINK', next_key()) end
  end
end
