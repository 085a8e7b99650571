-- The twin of fixed_window.py. Lua has no time zones, so a quota's rule brings its boundaries.
local function window_end(bucket, time)
  local origin = 0
  if bucket.boundaries then
    for _, boundary in ipairs(bucket.boundaries) do
      if boundary > time then return boundary end
      origin = boundary
    end
  end
  return time - (time - origin) % bucket.period + bucket.period
end

algorithms.fixed_window = {
  open = function(bucket, state, now)
    local expires, stamp, stored_end, used = 0, now, 0, 0
    if state then expires, stamp, stored_end, used = unpack_state('<dddd', state) end
    if stored_end <= now then stamp, used = now, 0 end
    stamp = max(stamp, now)
    local ends = window_end(bucket, stamp)
    bucket.expires, bucket.stamp, bucket.used = expires, stamp, used
    bucket.ends, bucket.stale = ends, used > 0 and stored_end ~= ends
  end,

  wait_for = function(bucket, level, now)
    return bucket.used > level and bucket.ends - now or 0
  end,

  add = function(bucket, units)
    bucket.used = bucket.used + units
  end,

  refund = function(bucket, units, charged_at)
    if window_end(bucket, charged_at) == bucket.ends then
      bucket.used = max(0, bucket.used - units)
    end
  end,

  dump = function(bucket, expires)
    return pack('<dddd', expires, bucket.stamp, bucket.ends, bucket.used)
  end,
}
