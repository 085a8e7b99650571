-- The twin of slots.py. Here a slot's holder can die, so each slot is a lease: a ticket in a
-- sorted set, scored by when it lapses unless it is renewed.
local LEASE_MS = 5000

local function count_leases(key, now)
  redis.call('ZREMRANGEBYSCORE', key, '-inf', floor(now / 1000))
  return redis.call('ZCARD', key)
end

local function lease(key, ticket, now)
  local lapses = floor(now / 1000) + LEASE_MS
  redis.call('ZADD', key, lapses, ticket)
  redis.call('PEXPIREAT', key, lapses)
end

algorithms.slots = {
  open = function(bucket, _, now, key)
    bucket.key, bucket.used = key, count_leases(key, now)
  end,

  wait_for = function(bucket, level)
    return bucket.used > level and 1000000 or 0
  end,

  add = function(bucket, units, now, ticket)
    if units == 0 then return end
    lease(bucket.key, ticket, now)
    bucket.used = bucket.used + 1
  end,

  save = function() end,
}
