-- One call carries many operations, each run alone and in order at one instant.
--
-- ARGV[1] is the time, or empty for Redis's own. Then come two arguments for each operation:
-- its JSON, which is decoded once however often it repeats, and a ticket. The operations take
-- their keys from KEYS in turn, and append their numbers to one flat reply.

local now = tonumber(ARGV[1])
if not now then
  local time = redis.call('TIME')
  now = time[1] * 1000000 + time[2]
end

local reply, replied = {}, 0
local taken = 0 -- how many of KEYS earlier operations have used

local function answer(...)
  for _, number in ipairs({ ... }) do
    replied = replied + 1
    reply[replied] = number
  end
end

-- Each key is read once and written once, however many requests of this call share it.
local states = {}
for first = 1, #KEYS, 1000 do
  local values = redis.call('MGET', unpack(KEYS, first, min(first + 999, #KEYS)))
  for offset = 1, #values do states[KEYS[first + offset - 1]] = values[offset] end
end
local buckets = {}

local function expiry(time)
  return string.format('%d', ceil(time / 1000))
end

local function save(key, bucket)
  local algorithm = bucket.rule.algorithm
  local reset = bucket.reset or algorithm.wait_for(bucket, 0, now)
  if reset == 0 then
    states[key] = false
    redis.call('DEL', key)
  elseif algorithm.save then
    algorithm.save(bucket, expiry(now + reset))
  else
    states[key] = algorithm.dump(bucket)
    redis.call('SET', key, states[key], 'PXAT', expiry(now + reset))
  end
end

-- `stale` marks a bucket that is to be saved.
local function close(key)
  local bucket = buckets[key]
  if bucket and bucket.stale then save(key, bucket) end
  buckets[key] = nil
end

local function open(key, rule)
  local bucket = buckets[key]
  if bucket then
    if bucket.rule == rule then return bucket end
    close(key)
  end
  bucket = rule.algorithm.open(rule, states[key], now, key)
  buckets[key] = bucket
  return bucket
end

local operations = {}
local opened = {}

-- Answers wait, remaining and reset for each rule; then 1 if allowed, and the time.
function operations.admit(operation, ticket)
  local rules, allowed = operation.rules, 1
  for index = 1, #rules do
    local rule = rules[index]
    local bucket, wait = open(KEYS[taken + index], rule), 0
    if bucket.used > rule.room then
      wait = rule.algorithm.wait_for(bucket, rule.room, now)
      if not rule.shadow then allowed = 0 end
    end
    opened[index] = bucket
    reply[replied + 3 * index - 2], reply[replied + 3 * index - 1] = wait, 0
    reply[replied + 3 * index] = 0
  end
  for index = 1, #rules do
    local rule, bucket = rules[index], opened[index]
    if allowed == 1 and reply[replied + 1] == 0 then
      rule.algorithm.add(bucket, rule.cost, now, ticket)
      bucket.stale = true
    end
    local reset, remaining = rule.algorithm.wait_for(bucket, 0, now), rule.capacity - bucket.used
    bucket.reset = reset
    reply[replied + 2], reply[replied + 3] = remaining > 0 and remaining or 0, reset
    replied = replied + 3
  end
  reply[replied + 1], reply[replied + 2] = allowed, now
  replied, taken = replied + 2, taken + #rules
end

function operations.peek(operation)
  for _, rule in ipairs(operation.rules) do
    taken = taken + 1
    local key, algorithm = KEYS[taken], rule.algorithm
    close(key)
    local bucket = algorithm.open(rule, states[key], now, key)
    answer(algorithm.wait_for(bucket, rule.room, now), max(0, rule.capacity - bucket.used),
           algorithm.wait_for(bucket, 0, now))
  end
end

-- The ticket holds the units to add or give back, and when they were charged.
function operations.correct(operation, ticket)
  taken = taken + 1
  local rule = operation.rules[1]
  local bucket = open(KEYS[taken], rule)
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
  buckets[KEYS[taken]], states[KEYS[taken]] = nil, false
  redis.call('DEL', KEYS[taken])
end

function operations.renew(_, ticket)
  taken = taken + 1
  close(KEYS[taken])
  lease(KEYS[taken], ticket, now)
end

function operations.release(_, ticket)
  taken = taken + 1
  close(KEYS[taken])
  redis.call('ZREM', KEYS[taken], ticket)
end

-- Answers how many processes are alive, and this one's place among them.
function operations.beat(_, process)
  taken = taken + 1
  local key = KEYS[taken]
  lease(key, process, now)
  local alive, place = count_leases(key, now), 0
  for _, other in ipairs(redis.call('ZRANGE', key, 0, -1)) do
    if other < process then place = place + 1 end
  end
  answer(alive, place)
end

-- Processes that found no free slot stand in a line, so that a busy one cannot take back each
-- slot as it frees it. A place lapses unless its process keeps asking.
local PLACE_LAPSES = 500000

local function take_slots(slots_key, line_key, in_flight, wanted, process)
  local line, ahead, standing = {}, 0, false
  for _, place in ipairs(states[line_key] and cmsgpack.unpack(states[line_key]) or {}) do
    if place[1] == process then
      place[2], standing = now, true
      line[#line + 1] = place
    elseif math.abs(now - place[2]) < PLACE_LAPSES then
      line[#line + 1] = place
      if not standing then ahead = ahead + 1 end
    end
  end
  local granted = max(0, min(wanted, in_flight - count_leases(slots_key, now) - ahead))
  if granted == 0 and wanted > 0 then
    if not standing then line[#line + 1] = { process, now } end
  elseif standing then
    table.remove(line, ahead + 1)
  end
  if #line > 0 or states[line_key] then
    states[line_key] = cmsgpack.pack(line)
    redis.call('SET', line_key, states[line_key], 'PXAT', expiry(now + PLACE_LAPSES))
  end
  return granted
end

local function set_departure(key, last, interval)
  states[key] = pack('<dd', last, now)
  redis.call('SET', key, states[key], 'PXAT', expiry(max(last + interval, now) + 1000000))
end

-- Answers how many departures are granted, the delay and time of the first, and the one before.
function operations.claim(claim, ticket)
  local pace_key, slots_key, line_key = KEYS[taken + 1], KEYS[taken + 2], KEYS[taken + 3]
  taken = taken + 3
  local granted = claim.wanted
  if claim.in_flight > 0 then
    granted = take_slots(slots_key, line_key, claim.in_flight, granted, claim.process)
    for number = 0, granted - 1 do lease(slots_key, ticket .. '.' .. number, now) end
  end
  local last, stamp = 0, 0
  if states[pace_key] then last, stamp = unpack_state('<dd', states[pace_key]) end
  local first = first_departure(claim.interval, last, stamp, now, claim.earliest)
  if granted > 0 then
    set_departure(pace_key, first + (granted - 1) * claim.interval, claim.interval)
  end
  answer(granted, first - now, first, last)
end

-- Only while nobody has claimed a later time: that one would no longer be an interval away.
function operations.give_back(claim)
  taken = taken + 1
  local key = KEYS[taken]
  if states[key] and unpack_state('<d', states[key]) == claim.last then
    set_departure(key, claim.last_used, claim.interval)
  end
end

local decoded = {}
for index = 2, #ARGV, 2 do
  local operation = decoded[ARGV[index]]
  if not operation then
    operation = cjson.decode(ARGV[index])
    operation.run = operations[operation.name]
    for _, rule in ipairs(operation.rules or {}) do
      rule.algorithm, rule.room = algorithms[rule.algorithm], rule.capacity - rule.cost
    end
    decoded[ARGV[index]] = operation
  end
  operation.run(operation, ARGV[index + 1])
end

for key, bucket in pairs(buckets) do
  if bucket.stale then save(key, bucket) end
end
return reply
