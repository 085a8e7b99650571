-- A slot is a hash of records by run. Each step has an index: a sorted set of "START VERSION",
-- scored by the start. Every key expires.
local operations = {}

local function keep_at_least(key, seconds)
  if redis.call('TTL', key) < tonumber(seconds) then redis.call('EXPIRE', key, seconds) end
end

-- For each record, the keys are its slot and its index.
function operations.write()
  local now = tonumber(redis.call('TIME')[1])
  for n = 1, #KEYS / 2 do
    local slot, index = KEYS[2 * n - 1], KEYS[2 * n]
    local step, start, run, data, kept_for = unpack(ARGV, 5 * n - 2, 5 * n + 2)
    redis.call('HSET', slot, run, data)
    keep_at_least(slot, kept_for)
    redis.call('ZREMRANGEBYSCORE', index, start, start)
    redis.call('ZADD', index, start, start .. ' ' .. ARGV[2])
    keep_at_least(index, kept_for)
    -- No slot that began this long before is still kept. The writer's clock may be ahead.
    local oldest = math.min(tonumber(start), now) - redis.call('TTL', index) - step
    redis.call('ZREMRANGEBYSCORE', index, '-inf', '(' .. oldest)
  end
end

function operations.read()
  local slots = {}
  for n, key in ipairs(KEYS) do slots[n] = redis.call('HGETALL', key) end
  return slots
end

function operations.forget()
  local time = redis.call('TIME')
  local now_ms, hashed, kept_for = time[1] * 1000 + math.floor(time[2] / 1000), ARGV[2], ARGV[3]
  local latest = redis.call('ZRANGE', KEYS[1], -1, -1, 'WITHSCORES')[2] or 0
  redis.call('ZREMRANGEBYSCORE', KEYS[1], '-inf', now_ms - kept_for * 1000)
  redis.call('ZADD', KEYS[1], math.max(now_ms, latest + 1), hashed)
  keep_at_least(KEYS[1], kept_for)
end

function operations.forgotten()
  return redis.call('ZRANGE', KEYS[1], '(' .. ARGV[2], '+inf', 'BYSCORE', 'WITHSCORES')
end

return operations[ARGV[1]]()
