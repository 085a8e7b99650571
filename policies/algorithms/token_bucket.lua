-- The twin of token_bucket.py.
local LONGEST_WAIT = 3e15

function algorithms.token_bucket(rule, room, now)
  local count, period, capacity = rule.count, rule.period, rule.capacity

  local function time_to_earn(units, credit)
    local owed = units * period - credit
    if owed < LONGEST_WAIT then return (owed + -owed % count) / count end
    local whole, rest = muldiv(units, period, count)
    return min(whole + ceil((rest - credit) / count), LONGEST_WAIT)
  end

  return function(state, units, charged_at)
    local now = now -- a local is read faster than an upvalue
    local expires, stamp, since, used, credit, changed = 0, now, now, 0, 0, false
    if state ~= FRESH then
      local old_count, old_period
      expires, stamp, since, used, credit, old_count, old_period = unpack_state('<ddddddd', state)
      if now > stamp then
        local earned, rest = 0, (now - stamp) * old_count
        if rest >= EXACT then earned, rest = muldiv(now - stamp, old_count, old_period) end
        rest = rest + credit
        credit = rest % old_period
        used, stamp = used - earned - (rest - credit) / old_period, now
      end
      if used <= 0 then
        stamp, since, used, credit = now, now, 0, 0
      elseif old_count ~= count or old_period ~= period then
        credit, changed = muldiv(credit, period, old_period), true
      end
    end

    local wait = 0
    if used > room then
      wait = stamp - now + time_to_earn(used - room, credit)
    elseif units then
      if units >= 0 or charged_at >= since then used = used + units end
      changed = true
    end
    if used <= 0 then return 0, capacity, 0, changed and FRESH or state, 0 end

    local remaining = capacity - used
    local reset, ttl = stamp - now + time_to_earn(used, credit), 0
    if not changed then return wait, remaining, reset, state, 0 end
    if expires < now + reset then
      -- Moving an expiry costs as much again as the write, so it is set ahead.
      ttl = reset + max(reset, 1000000)
      expires = now + ttl
    end
    state = pack('<ddddddd', expires, stamp, since, used, credit, count, period)
    return wait, remaining, reset, state, ttl
  end
end
