-- One topic of the outbox. `messages` maps an id to "ADDED BODY". `due` holds those ids by when they
-- may next be taken, and `finished` the ids that were lately removed, by when.
local messages, due, finished = unpack(KEYS)

-- Every call renews this, so only a fleet that is gone lets its messages expire.
local KEPT_FOR_SECONDS = 30 * 86400

local time = redis.call('TIME')
local now = tonumber(ARGV[2]) or time[1] * 1000000 + time[2]
local remembered_for = tonumber(ARGV[3])

local function from_now(delay)
  return string.format('%d', now + delay)
end

local function add(new, capacity)
  if redis.call('ZCARD', due) >= tonumber(capacity) then return 0 end
  for _, message in ipairs(cjson.decode(new)) do
    local id, body = unpack(message)
    local finished_at = tonumber(redis.call('ZSCORE', finished, id))
    if not (finished_at and finished_at > now - remembered_for) then
      redis.call('HSETNX', messages, id, from_now(0) .. ' ' .. body)
      redis.call('ZADD', due, 'NX', from_now(0), id)
    end
  end
  return 1
end

local function exchange(ids, delays, wanted, lease)
  -- Remove first: when Redis is out of memory, it allows a script whose first write is a removal.
  redis.call('ZREMRANGEBYSCORE', finished, '-inf', from_now(-remembered_for))
  for _, id in ipairs(cjson.decode(ids)) do
    redis.call('HDEL', messages, id)
    redis.call('ZREM', due, id)
    redis.call('ZADD', finished, from_now(0), id)
    redis.call('PEXPIRE', finished, remembered_for / 1000)
  end
  for id, delay in pairs(cjson.decode(delays)) do
    redis.call('ZADD', due, 'XX', from_now(delay), id)
  end
  local taken = {}
  for _, id in ipairs(redis.call('ZRANGEBYSCORE', due, '-inf', from_now(0), 'LIMIT', 0, wanted)) do
    local added, body = string.match(redis.call('HGET', messages, id) or '', '^(%d+) (.*)$')
    if added then
      redis.call('ZADD', due, from_now(lease), id)
      taken[#taken + 1] = { id, body, now - added }
    else -- `messages` was evicted
      redis.call('ZREM', due, id)
    end
  end
  local first = redis.call('ZRANGE', due, 0, 0, 'WITHSCORES')[2]
  if not first then redis.call('UNLINK', messages) end -- in case `due` was evicted
  return { taken, redis.call('ZCARD', due), (first or now) - now }
end

local reply = (ARGV[1] == 'add' and add or exchange)(unpack(ARGV, 4))
redis.call('EXPIRE', messages, KEPT_FOR_SECONDS)
redis.call('EXPIRE', due, KEPT_FOR_SECONDS)
return reply
