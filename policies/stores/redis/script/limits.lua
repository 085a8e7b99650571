-- The operations on limits. memory.py does the same for one process.
--
-- An operation brings a `bucket` for each of its rules: the rule's numbers and its algorithm's
-- functions. Each request's state is opened into that same table, which spares the collector.

local function save(bucket, key, reset)
  local expires = bucket.expires
  if reset == 0 then return delete(key) end
  if bucket.save then return bucket:save(milliseconds(now + reset)) end
  if expires < now + reset then
    -- Moving an expiry costs as much again as the write, so one that slides is set ahead.
    expires = now + reset + (bucket.slides and max(1000000, floor(reset / 4)) or 0)
    expiries[key] = expires
  end
  written[key] = bucket:dump(expires)
end

local figures = {}

-- Answers wait, remaining and reset for each rule; then 1 if allowed, and the time.
function operations.admit(operation)
  local buckets, allowed, now = operation.buckets, 1, now
  local ticket = operation.holds_slots and next_ticket()
  for index = 1, #buckets do
    local bucket, wait = buckets[index], 0
    bucket:open(state_at(taken + index), now, KEYS[taken + index])
    if bucket.used + bucket.cost > bucket.capacity then
      wait = bucket:wait_for(bucket.capacity - bucket.cost, now)
      if not bucket.shadow then allowed = 0 end
    end
    figures[3 * index - 2] = wait
  end
  for index = 1, #buckets do
    local bucket = buckets[index]
    local charged = allowed == 1 and figures[3 * index - 2] == 0
    if charged then bucket:add(bucket.cost, now, ticket) end
    local reset = bucket:wait_for(0, now)
    if charged or bucket.stale then save(bucket, KEYS[taken + index], reset) end
    local remaining = bucket.capacity - bucket.used
    figures[3 * index - 1], figures[3 * index] = remaining > 0 and remaining or 0, reset
  end
  local width = 3 * #buckets + 2
  figures[width - 1], figures[width] = allowed, now
  operation.layout = operation.layout or '<' .. string.rep('i8', width)
  reply[#reply + 1] = pack(operation.layout, unpack(figures, 1, width))
  taken = taken + #buckets
end

function operations.peek(operation)
  for _, bucket in ipairs(operation.buckets) do
    taken = taken + 1
    bucket:open(state_at(taken), now, KEYS[taken])
    answer(bucket:wait_for(bucket.capacity - bucket.cost, now),
           max(0, bucket.capacity - bucket.used), bucket:wait_for(0, now))
  end
end

-- The ticket holds the units to add or give back, and when they were charged.
function operations.correct(operation)
  taken = taken + 1
  local bucket = operation.buckets[1]
  local units, charged_at = string.match(next_ticket(), '(%S+) (%S+)')
  units = tonumber(units)
  bucket:open(state_at(taken), now, KEYS[taken])
  if units > 0 then
    bucket:add(units, now)
  else
    bucket:refund(-units, tonumber(charged_at))
  end
  save(bucket, KEYS[taken], bucket:wait_for(0, now))
end

function operations.reset()
  taken = taken + 1
  delete(KEYS[taken])
end
