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
local call, format = redis.call, string.format
local found = call('MGET', unpack(KEYS, 1, min(#KEYS, 4000))) -- by a key's place in KEYS
for place = 4001, #KEYS do -- unpack takes only so many
  found[place] = call('MGET', KEYS[place])[1]
end
local written = {} -- by key: what an earlier operation of this call has left there
local buckets = {} -- by key: those that are open. A `stale` one is saved when it is closed.

local function state_at(place)
  local state = written[KEYS[place]]
  if state == nil then return found[place] end
  return state
end

local function expiry(time)
  return format('%d', (time + -time % 1000) / 1000)
end

-- Returns what the key now holds, as MGET would see it.
local function save(key, bucket)
  local algorithm = bucket.rule.algorithm
  local reset = bucket.reset or algorithm.wait_for(bucket, 0, now)
  local fresh_at, state = now + reset, false
  if reset == 0 then
    call('DEL', key)
  elseif algorithm.save then
    algorithm.save(bucket, expiry(fresh_at))
  elseif bucket.expires and bucket.expires >= fresh_at then
    state = algorithm.dump(bucket, bucket.expires)
    call('SET', key, state, 'KEEPTTL')
  else
    -- Moving an expiry costs as much again as the write, so one that slides is set ahead.
    local expires = algorithm.slides and fresh_at + max(1000000, floor(reset / 4)) or fresh_at
    state = algorithm.dump(bucket, expires)
    call('SET', key, state, 'PXAT', expiry(expires))
  end
  return state
end

local function close(key)
  local bucket = buckets[key]
  if bucket and bucket.stale then written[key] = save(key, bucket) end
  buckets[key] = nil
end

local function open(place, rule)
  local key = KEYS[place]
  if buckets[key] then close(key) end
  local bucket = rule.algorithm.open(rule, state_at(place), now, key)
  buckets[key] = bucket
  return bucket
end

local operations = {}
