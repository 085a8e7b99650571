-- The twin of sliding_log.py. The log is a hash: entries by their number, and a header.
--
-- The header's last two numbers and each entry's third are optional, and a writer that knows
-- nothing of them drops them. So spans are trusted only from the entry `summed` onwards.

-- Expired entries deleted by one step: more than it can add, and too few to hold up Redis.
local DELETED_AT_ONCE = 16

local function span_of(number)
  local low = number % 2 ^ 30 -- the bit library has 32 bits
  return low == 0 and 2 ^ 30 or bit.band(low, -low)
end

function algorithms.sliding_log(rule, room, now)
  local period, capacity = rule.period, rule.capacity
  local key, head, tail, summed -- of the log in hand

  local function entry(number)
    local stored = call('HGET', key, number)
    return unpack_state(number >= summed and '<ddd' or '<dd', stored)
  end

  local function first_since(time)
    local low, stride = head, 1
    while low + stride <= tail and entry(low + stride) < time do
      low, stride = low + stride, 2 * stride
    end
    local high = min(low + stride, tail + 1)
    while low < high do
      local middle = floor((low + high) / 2)
      if entry(middle) < time then low = middle + 1 else high = middle end
    end
    return low
  end

  local function walk_back(number, budget, low)
    local total = 0
    while number >= low do
      local _, units, span_units = entry(number)
      local span = span_of(number)
      if number - span + 1 >= max(low, summed) and total + span_units <= budget then
        number, total = number - span, total + span_units
      elseif total + units <= budget then
        number, total = number - 1, total + units
      else
        break
      end
    end
    return number, total
  end

  local function change(number, units)
    local own = units
    while number <= tail do
      local time, before, span_units = entry(number)
      call('HSET', key, number, pack('<ddd', time, before + own, span_units + units))
      number, own = number + span_of(number), 0
    end
  end

  local function wait_for(used, newest)
    if room == 0 then return newest + period - now end
    local number, excess = head, used - room
    repeat -- past the head, only over entries with no sums, and if this is the nearer end
      local time, units = entry(number)
      number, excess = number + 1, excess - units
      if excess <= 0 then return time + period - now end
    until number >= summed or excess > room
    return entry((walk_back(tail, room, head))) + period - now
  end

  -- Returns how many units it found to give back.
  local function refund(units, charged_at)
    local number = first_since(charged_at)
    if number > tail then return 0 end
    local time, charged = entry(number)
    if time ~= charged_at then return 0 end
    units = min(units, charged)
    change(number, -units)
    tail = walk_back(tail, 0, head)
    summed = min(summed, tail + 1)
    return units
  end

  return function(log, units, charged_at)
    local header, used, newest, first = call('HGET', log, 'header'), 0, -1, 1
    if header then head, tail, used, newest = unpack_state('<dddd', header) end
    local lapsed = header and newest + period <= now
    if lapsed or not header then
      head, tail, used, summed = 1, 0, 0, 1
    elseif #header > 32 then
      first, summed = unpack_state('<dd', header, 33)
    else
      first, summed = head, tail + 1
    end
    key = log

    local trimmed = used > 0 and entry(head) + period <= now
    if trimmed then
      local live = first_since(now - period + 1)
      used, head = used - select(2, walk_back(live - 1, math.huge, head)), live
    end

    local wait, added = 0, 0
    if used > room then
      wait, units = wait_for(used, newest), nil
    elseif units and units > 0 then
      added = units
    elseif units and units < 0 then
      used = used - refund(-units, charged_at)
      if used > 0 then newest = entry(tail) end
    end
    local appends = added > 0 and (used == 0 or newest < now)
    if appends then newest = now end
    used = used + added

    local changed = units or lapsed or trimmed
    if used == 0 then return 0, capacity, 0, changed and function() call('UNLINK', key) end end

    return wait, capacity - used, newest + period - now, changed and function()
      if lapsed then call('UNLINK', key) end
      local kept = min(head, first + DELETED_AT_ONCE)
      for number = first, kept - 1 do call('HDEL', key, number) end
      if appends then
        tail = tail + 1
        local _, earlier = walk_back(tail - 1, math.huge, max(head, summed, tail - span_of(tail) + 1))
        call('HSET', key, tail, pack('<ddd', now, added, earlier + added))
      elseif added > 0 then
        change(tail, added)
      end
      call('HSET', key, 'header', pack('<dddddd', head, tail, used, newest, kept, summed))
      call('PEXPIREAT', key, deadline(newest + period - now))
    end
  end
end
