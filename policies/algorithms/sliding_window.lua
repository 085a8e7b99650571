-- The twin of sliding_window.py. The counts are the bucket's own array part.
local function weigh(bucket)
  local total = 0
  for index = 1, #bucket do total = total + bucket[index] end
  bucket.used = total - muldiv(bucket[1], bucket.stamp % bucket.length, bucket.length)
end

algorithms.sliding_window = {
  open = function(bucket, state, now)
    local length, size = ceil(bucket.period / bucket.slices), bucket.slices + 1
    bucket.expires, bucket.stamp, bucket.used, bucket.length = 0, now, 0, length
    for index = 1, size do bucket[index] = 0 end
    if state then
      local expires, stamp = unpack_state('<dd', state)
      bucket.expires, bucket.stamp = expires, max(stamp, now)
      local passed = floor(bucket.stamp / length) - floor(stamp / length)
      for index = 1, size - passed do
        bucket[index] = unpack_state('<d', state, 8 * (index + passed) + 9)
      end
      weigh(bucket)
    end
  end,

  wait_for = function(bucket, level, now)
    if bucket.used <= level then return 0 end
    local index, length = #bucket, bucket.length
    while bucket[index] <= level do
      level, index = level - bucket[index], index - 1
    end
    local gone_at = (floor(bucket.stamp / length) + index) * length
    return gone_at - muldiv(level, length, bucket[index]) - now
  end,

  add = function(bucket, units)
    bucket[#bucket] = bucket[#bucket] + units
    bucket.used = bucket.used + units
  end,

  refund = function(bucket, units, charged_at)
    local age = floor(bucket.stamp / bucket.length) - floor(charged_at / bucket.length)
    if age >= 0 and age < #bucket then
      bucket[#bucket - age] = max(0, bucket[#bucket - age] - units)
      weigh(bucket)
    end
  end,

  dump = function(bucket, expires)
    return pack('<dd' .. string.rep('d', #bucket), expires, bucket.stamp, unpack(bucket))
  end,
}
