-- The twin of sliding_window.py. Here `overrun` follows the counts, and only if it is set.
function algorithms.sliding_window(rule, room, now)
  local capacity, length, size = rule.capacity, ceil(rule.period / rule.slices), rule.slices + 1
  local layout = '<dd' .. string.rep('d', size)
  local counts, overrun = {}, 0 -- of the bucket in hand

  local function carried(count)
    return (count <= capacity or 0 < overrun and overrun <= capacity) and count or capacity
  end

  local function weigh(stamp)
    local oldest = carried(counts[1])
    local total = oldest - muldiv(oldest, stamp % length, length)
    for index = 2, size do total = total + counts[index] end
    return total
  end

  local function wait_for(level, stamp)
    local index = size
    while counts[index] <= level do
      level, index = level - counts[index], index - 1
    end
    local gone_at = stamp - stamp % length + index * length
    return gone_at - muldiv(level, length, carried(counts[index])) - now
  end

  return function(state, units, charged_at)
    local expires, stamp, kept = 0, now, 0
    overrun = #state > 8 * size + 16 and unpack_state('<d', state, 8 * size + 17) or 0
    if state ~= FRESH then
      local stored
      expires, stored = unpack_state('<dd', state)
      if stored > now then stamp = stored end
      local passed = (stamp - stamp % length - (stored - stored % length)) / length
      if passed < size then kept = size - passed end
      for index = 1, kept do counts[index] = unpack_state('<d', state, 8 * (index + passed) + 9) end
    end
    for index = kept + 1, size do counts[index] = 0 end

    local wait, used = 0, weigh(stamp)
    if used > room then
      wait, units = wait_for(room, stamp), nil
    elseif units and units >= 0 then
      counts[size], used = counts[size] + units, used + units
      local overran = counts[size] > capacity
      if units > 0 and (overran or 0 < overrun and overrun < capacity) then
        overrun = overran and capacity or 0
        used = weigh(stamp)
      end
    elseif units then
      local index = size - (floor(stamp / length) - floor(charged_at / length))
      if counts[index] then counts[index] = max(0, counts[index] + units) end
      used = weigh(stamp)
    end
    if used == 0 then return 0, capacity, 0, units and FRESH or state, 0 end

    local remaining, reset = capacity - used, wait_for(0, stamp)
    if not units then return wait, remaining, reset, state, 0 end
    local ttl = 0
    if expires < now + reset then expires, ttl = now + reset, reset end
    state = pack(layout, expires, stamp, unpack(counts))
    return wait, remaining, reset, overrun > 0 and state .. pack('<d', overrun) or state, ttl
  end
end
