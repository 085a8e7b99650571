-- The twin of sliding_window.py.
function algorithms.sliding_window(rule, room, now)
  local capacity, length, size = rule.capacity, ceil(rule.period / rule.slices), rule.slices + 1
  local layout = '<dd' .. string.rep('d', size)
  local counts = {} -- of the bucket in hand

  local function weigh(stamp)
    local total = 0
    for index = 1, size do total = total + counts[index] end
    return total - muldiv(counts[1], stamp % length, length)
  end

  local function wait_for(level, stamp)
    local index = size
    while counts[index] <= level do
      level, index = level - counts[index], index - 1
    end
    local gone_at = stamp - stamp % length + index * length
    return gone_at - muldiv(level, length, counts[index]) - now
  end

  return function(state, units, charged_at)
    local expires, stamp, kept = 0, now, 0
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
    return wait, remaining, reset, pack(layout, expires, stamp, unpack(counts)), ttl
  end
end
