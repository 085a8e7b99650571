-- The twin of slots.py. Here a slot's holder can die, so each slot is a lease: a ticket in a
-- sorted set, scored by when it lapses unless it is renewed.
local LEASE_MS = 5000

-- Redis 7.0 is slow to turn a number into an argument, so times go as text.
local function count_leases(key, now)
  local count = redis.call('ZCARD', key)
  if count == 0 then return 0 end
  return count - redis.call('ZREMRANGEBYSCORE', key, '-inf', string.format('%d', now / 1000))
end

local function lease(key, ticket, now)
  local lapses = string.format('%d', now / 1000 + LEASE_MS)
  redis.call('ZADD', key, lapses, ticket)
  redis.call('PEXPIREAT', key, lapses)
end

function algorithms.slots(rule, room, now)
  local LOOK_AGAIN = 1000000

  return function(key, units, ticket)
    local wait, used, save = 0, count_leases(key, now), nil
    if used > room then
      wait = LOOK_AGAIN
    elseif units and units > 0 then
      used, save = used + 1, function() lease(key, ticket, now) end
    end
    return wait, rule.capacity - used, used > 0 and LOOK_AGAIN or 0, save
  end
end
