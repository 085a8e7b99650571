-- The twin of fixed_window.py. Lua has no time zones, so a quota's rule brings its boundaries.
local function window_end(rule, time)
  local origin = 0
  if rule.boundaries then
    for _, boundary in ipairs(rule.boundaries) do
      if boundary > time then return boundary end
      origin = boundary
    end
  end
  return time - (time - origin) % rule.period + rule.period
end

algorithms.fixed_window = {
  open = function(rule, state, now)
    local expires, stamp, stored_end, used = nil, now, 0, 0
    if state then expires, stamp, stored_end, used = unpack_state('<dddd', state) end
    if stored_end <= now then stamp, used = now, 0 end
    stamp = max(stamp, now)
    local ends = window_end(rule, stamp)
    return { rule = rule, used = used, stamp = stamp, ends = ends, expires = expires,
             stale = used > 0 and stored_end ~= ends }
  end,

  wait_for = function(bucket, level, now)
    return bucket.used > level and bucket.ends - now or 0
  end,

  add = function(bucket, units)
    bucket.used = bucket.used + units
  end,

  refund = function(bucket, units, charged_at)
    if window_end(bucket.rule, charged_at) == bucket.ends then
      bucket.used = max(0, bucket.used - units)
    end
  end,

  dump = function(bucket, expires)
    return pack('<dddd', expires, bucket.stamp, bucket.ends, bucket.used)
  end,
}
