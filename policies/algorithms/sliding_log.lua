-- The twin of sliding_log.py. The log is a hash: entries by their number, and a header.
local function log_entry(bucket, number)
  return unpack_state('<dd', redis.call('HGET', bucket.key, number))
end

algorithms.sliding_log = {
  open = function(bucket, _, now, key)
    local header = redis.call('HGET', key, 'header')
    local head, tail, used, newest = 1, 0, 0, -1
    if header then head, tail, used, newest = unpack_state('<dddd', header) end
    bucket.key, bucket.stored_head, bucket.tail, bucket.newest = key, head, tail, newest
    if newest + bucket.period <= now then head, used = tail + 1, 0 end
    while head <= tail do
      local time, units = log_entry(bucket, head)
      if time + bucket.period > now then break end
      head, used = head + 1, used - units
    end
    bucket.head, bucket.used, bucket.stale = head, used, head > bucket.stored_head
  end,

  wait_for = function(bucket, level, now)
    if bucket.used <= level then return 0 end
    local time, number, excess = bucket.newest, bucket.head, bucket.used - level
    while level > 0 and excess > 0 do
      local units
      time, units = log_entry(bucket, number)
      number, excess = number + 1, excess - units
    end
    return time + bucket.period - now
  end,

  add = function(bucket, units, now)
    if units == 0 then return end
    local earlier, _ = 0, nil
    if bucket.used > 0 and bucket.newest >= now then
      _, earlier = log_entry(bucket, bucket.tail)
    else
      bucket.tail, bucket.newest = bucket.tail + 1, now
    end
    redis.call('HSET', bucket.key, bucket.tail, pack('<dd', bucket.newest, earlier + units))
    bucket.used = bucket.used + units
  end,

  refund = function(bucket, units, charged_at)
    local low, high = bucket.head, bucket.tail + 1
    while low < high do
      local middle = floor((low + high) / 2)
      if log_entry(bucket, middle) < charged_at then low = middle + 1 else high = middle end
    end
    if low > bucket.tail then return end
    local time, charged = log_entry(bucket, low)
    if time ~= charged_at then return end
    units = min(units, charged)
    redis.call('HSET', bucket.key, low, pack('<dd', time, charged - units))
    bucket.used = bucket.used - units
    while bucket.tail >= bucket.head do
      bucket.newest, charged = log_entry(bucket, bucket.tail)
      if charged > 0 then break end
      redis.call('HDEL', bucket.key, bucket.tail)
      bucket.tail = bucket.tail - 1
    end
  end,

  save = function(bucket, expires)
    for number = bucket.stored_head, bucket.head - 1 do redis.call('HDEL', bucket.key, number) end
    redis.call('HSET', bucket.key, 'header',
               pack('<dddd', bucket.head, bucket.tail, bucket.used, bucket.newest))
    redis.call('PEXPIREAT', bucket.key, expires)
  end,
}
