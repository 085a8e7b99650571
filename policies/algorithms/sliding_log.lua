-- The twin of sliding_log.py. The log is a hash: entries by their number, and a header.
function algorithms.sliding_log(rule, room, now)
  local call, period, capacity = redis.call, rule.period, rule.capacity

  local function entry(key, number)
    return unpack_state('<dd', call('HGET', key, number))
  end

  local function wait_for(key, number, excess)
    while true do
      local time, units = entry(key, number)
      number, excess = number + 1, excess - units
      if excess <= 0 then return time + period - now end
    end
  end

  -- Returns how many units it found to give back.
  local function refund(key, low, tail, units, charged_at)
    local high = tail + 1
    while low < high do
      local middle = floor((low + high) / 2)
      if entry(key, middle) < charged_at then low = middle + 1 else high = middle end
    end
    if low > tail then return 0 end
    local time, charged = entry(key, low)
    if time ~= charged_at then return 0 end
    units = min(units, charged)
    call('HSET', key, low, pack('<dd', time, charged - units))
    return units
  end

  return function(key, units, charged_at)
    local header = call('HGET', key, 'header')
    local stored_head, tail, used, newest = 1, 0, 0, -1
    if header then stored_head, tail, used, newest = unpack_state('<dddd', header) end
    local lapsed = header and newest + period <= now
    if lapsed then stored_head, tail, used = 1, 0, 0 end
    local head = stored_head
    while head <= tail do
      local time, charged = entry(key, head)
      if time + period > now then break end
      head, used = head + 1, used - charged
    end

    local wait, added = 0, nil
    if used > room then
      wait, units = room == 0 and newest + period - now or wait_for(key, head, used - room), nil
    elseif units and units > 0 then
      local earlier, _ = 0, nil
      if used > 0 and newest >= now then
        _, earlier = entry(key, tail)
      else
        tail, newest = tail + 1, now
      end
      used, added = used + units, pack('<dd', newest, earlier + units)
    elseif units and units < 0 then
      used = used - refund(key, head, tail, -units, charged_at)
      while tail >= head do
        local charged
        newest, charged = entry(key, tail)
        if charged > 0 then break end
        call('HDEL', key, tail)
        tail = tail - 1
      end
    end

    local changed = units or lapsed or head > stored_head
    if used == 0 then return 0, capacity, 0, changed and function() call('UNLINK', key) end end

    return wait, max(0, capacity - used), newest + period - now, changed and function()
      if lapsed then call('UNLINK', key) end
      for number = stored_head, head - 1 do call('HDEL', key, number) end
      if added then call('HSET', key, tail, added) end
      call('HSET', key, 'header', pack('<dddd', head, tail, used, newest))
      call('PEXPIREAT', key, deadline(newest + period, now))
    end
  end
end
