-- The operations on one bucket. memory.py does the same for one process.

-- What the rule's step takes.
local function state_of(rule, key)
  if not rule.field then return key end
  return call('HGET', key, rule.field) or FRESH
end

-- Answers five numbers for each rule: as `admit` does, and then the rest of a LimitStatus.
function operations.peek(operation)
  return function()
    for index, rule in ipairs(operation.rules) do
      local state, own = nil, rule
      if rule.boundaries then
        state, own = quotas().edits().peek(rule, own_key(index))
      else
        state = state_of(rule, own_key(index))
      end
      local wait, remaining, reset = step_of(own)(state)
      local withheld, ends = rule.capacity - own.capacity, rule.day and own.boundaries[2] or 0
      answer(5 * index - 5, wait, remaining, reset, withheld, ends)
    end
  end
end

-- Whether the key's owner has been forgotten since then; see forgotten.py.
local function is_forgotten(key, since)
  local namespace = string.sub(KEYS[1], 1, -#'v1:fleet:clock' - 1)
  local subject = string.sub(key, #namespace + #'v1:' + 1)
  local owner = string.match('|' .. subject, '|(@[^|/]*)') or string.match(subject, '[^|/]*')
  local time = call('HGET', namespace .. 'forgotten:v1', redis.sha1hex(owner))
  return time and tonumber(time) >= since
end

-- The ticket holds the units to add or give back, and when they were charged. A batch's also has
-- when that batch began.
function operations.adjust(operation)
  local rule, step = operation.rule, step_of(operation.rule)
  return function(ticket, other_key)
    local key, units, charged_at, since = other_key or own_key(1), unpack(cjson.decode(ticket))
    if rule.terms and is_forgotten(key, since or charged_at) then return answer(0, 0, 0) end
    if rule.boundaries then
      return answer(0, quotas().edits().adjust(rule, key, units, charged_at))
    end
    local state = state_of(rule, key)
    local _, remaining, reset, change, ttl = step(state, units, charged_at + skew_of(rule))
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
    local bucket = window .. quotas().subject_of(own_key(1))
    if call('HSETNX', done, bucket, '') == 0 then return answer(0, 0, 0) end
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
    if operation.rule.boundaries then return quotas().edits().reset(operation.rule, own_key(1)) end
    if field then call('HDEL', own_key(1), field) else call('UNLINK', own_key(1)) end
  end
end
