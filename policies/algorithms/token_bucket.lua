-- The twin of token_bucket.py.
algorithms.token_bucket = {
  slides = true, -- every charge moves the time at which it is fresh again

  open = function(rule, state, now)
    if state then
      local expires, stamp, since, used, credit, count, period = unpack_state('<ddddddd', state)
      if now > stamp then
        local earned, rest = muldiv(now - stamp, count, period)
        credit = credit + rest
        if credit >= period then earned, credit = earned + 1, credit - period end
        used, stamp = used - earned, now
      end
      if used > 0 then
        local stale = count ~= rule.count or period ~= rule.period
        if stale then credit = muldiv(credit, rule.period, period) end
        return { rule = rule, used = used, credit = credit, stamp = stamp, since = since,
                 stale = stale, expires = expires }
      end
    end
    return { rule = rule, used = 0, credit = 0, stamp = now, since = now, stale = false,
             expires = state and unpack_state('<d', state) }
  end,

  wait_for = function(bucket, level, now)
    if bucket.used <= level then return 0 end
    local rule = bucket.rule
    local whole, rest = muldiv(bucket.used - level, rule.period, rule.count)
    rest = rest - bucket.credit
    local wait = whole + (rest + -rest % rule.count) / rule.count
    return bucket.stamp - now + (wait < 3e15 and wait or 3e15)
  end,

  add = function(bucket, units)
    bucket.used = bucket.used + units
  end,

  refund = function(bucket, units, charged_at)
    if charged_at >= bucket.since then
      bucket.used = max(0, bucket.used - units)
      if bucket.used == 0 then bucket.credit = 0 end
    end
  end,

  dump = function(bucket, expires)
    local rule = bucket.rule
    return pack('<ddddddd', expires, bucket.stamp, bucket.since, bucket.used, bucket.credit,
                rule.count, rule.period)
  end,
}
