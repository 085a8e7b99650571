-- The operations on an upstream's queue.

-- Processes that found no free slot stand in a line, so that a busy one cannot take back each
-- slot as it frees it. A place lapses unless its process keeps asking.
local PLACE_LAPSES = 500000

local function take_slots(slots_key, line_key, stored_line, in_flight, wanted, process)
  local line, ahead, standing = {}, 0, false
  for _, place in ipairs(stored_line and cmsgpack.unpack(stored_line) or {}) do
    if place[1] == process then
      place[2], standing = now, true
      line[#line + 1] = place
    elseif math.abs(now - place[2]) < PLACE_LAPSES then
      line[#line + 1] = place
      if not standing then ahead = ahead + 1 end
    end
  end
  local granted = max(0, min(wanted, in_flight - count_leases(slots_key, now) - ahead))
  if granted == 0 and wanted > 0 then
    if not standing then line[#line + 1] = { process, now } end
  elseif standing then
    table.remove(line, ahead + 1)
  end
  if #line > 0 or stored_line then
    written[line_key] = cmsgpack.pack(line)
    call('SET', line_key, written[line_key], 'PXAT', expiry(now + PLACE_LAPSES))
  end
  return granted
end

local function set_departure(key, last, interval)
  written[key] = pack('<dd', last, now)
  call('SET', key, written[key], 'PXAT', expiry(max(last + interval, now) + 1000000))
end

-- Answers how many departures are granted, the delay and time of the first, and the one before.
function operations.claim(claim, ticket)
  local pace_key, slots_key, line_key = KEYS[taken + 1], KEYS[taken + 2], KEYS[taken + 3]
  local departure, line = state_at(taken + 1), state_at(taken + 3)
  taken = taken + 3
  local granted = claim.wanted
  if claim.in_flight > 0 then
    granted = take_slots(slots_key, line_key, line, claim.in_flight, granted, claim.process)
    for number = 0, granted - 1 do lease(slots_key, ticket .. '.' .. number, now) end
  end
  local last, stamp = 0, 0
  if departure then last, stamp = unpack_state('<dd', departure) end
  local first = first_departure(claim.interval, last, stamp, now, claim.earliest)
  if granted > 0 then
    set_departure(pace_key, first + (granted - 1) * claim.interval, claim.interval)
  end
  answer(granted, first - now, first, last)
end

-- Only while nobody has claimed a later time: that one would no longer be an interval away.
function operations.give_back(claim)
  taken = taken + 1
  local departure = state_at(taken)
  if departure and unpack_state('<d', departure) == claim.last then
    set_departure(KEYS[taken], claim.last_used, claim.interval)
  end
end
