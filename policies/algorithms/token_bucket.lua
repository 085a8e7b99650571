-- The twin of token_bucket.py.
algorithms.token_bucket = {
  slides = true, -- every charge moves the time at which it is fresh again

  open = function(bucket, state, now)
    local expires, stamp, since, used, credit, count, period = 0, now, now, 0, 0, 0, 0
    if state then
      expires, stamp, since, used, credit, count, period = unpack_state('<ddddddd', state)
      if now > stamp then
        local earned, rest = muldiv(now - stamp, count, period)
        credit = credit + rest
        if credit >= period then earned, credit = earned + 1, credit - period end
        used, stamp = used - earned, now
      end
      if used <= 0 then stamp, since, used, credit = now, now, 0, 0 end
    end
    local stale = used > 0 and (count ~= bucket.count or period ~= bucket.period)
    if stale then credit = muldiv(credit, bucket.period, period) end
    bucket.expires, bucket.stamp, bucket.since = expires, stamp, since
    bucket.used, bucket.credit, bucket.stale = used, credit, stale
  end,

  wait_for = function(bucket, level, now)
    local excess, count = bucket.used - level, bucket.count
    if excess <= 0 then return 0 end
    local whole, rest = muldiv(excess, bucket.period, count)
    rest = rest - bucket.credit
    local wait = whole + (rest + -rest % count) / count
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
    return pack('<ddddddd', expires, bucket.stamp, bucket.since, bucket.used, bucket.credit,
                bucket.count, bucket.period)
  end,
}
