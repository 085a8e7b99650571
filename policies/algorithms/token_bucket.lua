-- The twin of token_bucket.py. A state of 0.2.0 ends before the capacity, and 0.2.0 reads no further.
local LONGEST_WAIT = 3e15

local function time_to_earn(units, credit, count, period)
  local owed = units * period - credit
  if owed < LONGEST_WAIT then return (owed + -owed % count) / count end
  local whole, rest = muldiv(units, period, count)
  return min(whole + ceil((rest - credit) / count), LONGEST_WAIT)
end

function algorithms.token_bucket(rule, room, now)
  local count, period, capacity = rule.count, rule.period, rule.capacity

  return function(state, units, charged_at)
    local now = now -- a local is read faster than an upvalue
    local expires, stamp, since, used, credit, changed = 0, now, now, 0, 0, false
    local former_capacity, former_used, full_at = 0, 0, 0
    if state ~= FRESH then
      local size, old_count, old_period, old_capacity = #state
      expires, stamp, since, used, credit, old_count, old_period, old_capacity =
        unpack_state(size > 56 and '<dddddddd' or '<ddddddd', state)
      if size == 56 then old_capacity = capacity end
      if size > 64 and unpack_state('<d', state, 81) > now then
        former_capacity, former_used, full_at = unpack_state('<ddd', state, 65)
      end
      if now > stamp then
        local earned, rest = 0, (now - stamp) * old_count
        if rest >= EXACT then earned, rest = muldiv(now - stamp, old_count, old_period) end
        rest = rest + credit
        credit = rest % old_period
        used, stamp = used - earned - (rest - credit) / old_period, now
      end
      if used <= 0 then stamp, since, used, credit = now, now, 0, 0 end

      if old_count ~= count or old_period ~= period or old_capacity ~= capacity then
        if capacity < old_capacity or count / period < old_count / old_period then
          if used > capacity then
            former_capacity, former_used = max(former_capacity, old_capacity), max(former_used, used)
            full_at = max(full_at, stamp + time_to_earn(used, credit, old_count, old_period))
            used = capacity
          end
        elseif full_at > 0 then
          local left = min(former_used, (muldiv(full_at - now, count, period)))
          if capacity < former_capacity then left = min(left, capacity) end
          used = max(used, left)
        end
        credit, changed = muldiv(credit, period, old_period), used > 0 or full_at > 0
      end
    end

    local wait = 0
    if used > room then
      wait = stamp - now + time_to_earn(used - room, credit, count, period)
    elseif units then
      if units >= 0 or charged_at >= since then used = used + units end
      changed = true
    end

    local reset, ttl = 0, 0
    if used > 0 then
      reset = stamp - now + time_to_earn(used, credit, count, period)
    elseif full_at > 0 then
      used, credit = 0, 0
    else
      return 0, capacity, 0, changed and FRESH or state, 0
    end
    if not changed then return wait, capacity - used, reset, state, 0 end
    if expires < now + reset then
      -- Moving an expiry costs as much again as the write, so it is set ahead.
      ttl = reset + max(reset, 1000000)
      expires = now + ttl
    end
    state = pack('<dddddddd', expires, stamp, since, used, credit, count, period, capacity)
    if full_at > 0 then state = state .. pack('<ddd', former_capacity, former_used, full_at) end
    return wait, capacity - used, reset, state, ttl
  end
end
