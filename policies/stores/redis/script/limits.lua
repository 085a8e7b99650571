-- The operations on limits. memory.py does the same for one process.

local opened, waits = {}, {}

-- Answers wait, remaining and reset for each rule; then 1 if allowed, and the time.
function operations.admit(operation, ticket)
  local rules, allowed = operation.rules, 1
  local reply, at, now = reply, replied, now
  for index = 1, #rules do
    local rule, bucket, wait = rules[index], buckets[KEYS[taken + index]], 0
    if not bucket or bucket.rule ~= rule then bucket = open(taken + index, rule) end
    if bucket.used > rule.room then
      wait = rule.algorithm.wait_for(bucket, rule.room, now)
      if not rule.shadow then allowed = 0 end
    end
    opened[index], waits[index] = bucket, wait
  end
  for index = 1, #rules do
    local rule, bucket, wait = rules[index], opened[index], waits[index]
    local algorithm = rule.algorithm
    if allowed == 1 and wait == 0 then
      algorithm.add(bucket, rule.cost, now, ticket)
      bucket.stale = true
    end
    local reset, remaining = algorithm.wait_for(bucket, 0, now), rule.capacity - bucket.used
    bucket.reset = reset
    reply[at + 1] = wait
    reply[at + 2] = remaining > 0 and remaining or 0
    reply[at + 3] = reset
    at = at + 3
  end
  reply[at + 1] = allowed
  reply[at + 2] = now
  replied, taken = at + 2, taken + #rules
end

function operations.peek(operation)
  for _, rule in ipairs(operation.rules) do
    taken = taken + 1
    local key, algorithm = KEYS[taken], rule.algorithm
    close(key)
    local bucket = algorithm.open(rule, state_at(taken), now, key)
    answer(algorithm.wait_for(bucket, rule.room, now), max(0, rule.capacity - bucket.used),
           algorithm.wait_for(bucket, 0, now))
  end
end

-- The ticket holds the units to add or give back, and when they were charged.
function operations.correct(operation, ticket)
  taken = taken + 1
  local rule = operation.rules[1]
  local bucket = open(taken, rule)
  local units, charged_at = string.match(ticket, '(%S+) (%S+)')
  units = tonumber(units)
  if units > 0 then
    rule.algorithm.add(bucket, units, now)
  else
    rule.algorithm.refund(bucket, -units, tonumber(charged_at))
  end
  bucket.stale, bucket.reset = true, nil
end

function operations.reset()
  taken = taken + 1
  buckets[KEYS[taken]], written[KEYS[taken]] = nil, false
  call('DEL', KEYS[taken])
end
