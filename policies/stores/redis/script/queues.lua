-- The operations on an upstream's queue.

-- Processes that were granted nothing stand in a line, so that a busy one cannot take each turn
-- or slot as it comes free. A place lapses unless its process keeps asking.
local PLACE_LAPSES = 600000

-- Returns the line, how many stand before this process, and whether it stands there itself.
local function read_line(stored, process)
  local line, ahead, standing = {}, 0, false
  for _, place in ipairs(stored and cmsgpack.unpack(stored) or {}) do
    if place[1] == process then
      line[#line + 1], standing = { process, now }, true
    elseif math.abs(now - place[2]) < PLACE_LAPSES then
      line[#line + 1] = place
      if not standing then ahead = ahead + 1 end
    end
  end
  return line, ahead, standing
end

local function set_departure(key, last, interval)
  call('SET', key, pack('<dd', last, now), 'PXAT', deadline(last + interval + 1000000 - now))
end

-- Answers how many departures are granted, the delay and time of the first, and the one before.
local function grant(claim, ticket)
  local pace_key, slots_key, line_key = own_key(1), own_key(2), own_key(3)
  local departure, stored_line = call('GET', pace_key), call('GET', line_key)
  local last, stamp = 0, 0
  if departure then last, stamp = unpack_state('<dd', departure) end
  local first = first_departure(claim.interval, last, stamp, now, claim.earliest)

  -- Each process ahead in the line keeps a turn and a slot for itself.
  local line, ahead, standing = read_line(stored_line, claim.process)
  local granted = first + ahead * claim.interval - now <= claim.horizon and claim.wanted or 0
  if claim.in_flight > 0 then
    granted = max(0, min(granted, claim.in_flight - count_leases(slots_key, now) - ahead))
    for number = 0, granted - 1 do lease(slots_key, ticket .. '.' .. number, now) end
  end
  if granted == 0 and claim.wanted > 0 then
    if not standing then line[#line + 1] = { claim.process, now } end
  elseif standing then
    table.remove(line, ahead + 1)
  end
  if #line > 0 or stored_line then
    call('SET', line_key, cmsgpack.pack(line), 'PXAT', deadline(PLACE_LAPSES))
  end

  if granted > 0 then
    set_departure(pace_key, first + (granted - 1) * claim.interval, claim.interval)
  end
  answer(0, granted, first - now, first, last)
end

function operations.claim(claim)
  return function(ticket) grant(claim, ticket) end
end

-- Only while nobody has claimed a later time: that one would no longer be an interval away.
function operations.give_back(claim)
  return function()
    local key = own_key(1)
    local departure = call('GET', key)
    if departure and unpack_state('<d', departure) == claim.last then
      set_departure(key, claim.last_used, claim.interval)
    end
  end
end
