-- The operations on an upstream's queue.

-- Processes that were granted nothing stand in a line, so that a busy one cannot take each turn
-- or slot as it comes free. A place is a process, when it last asked, and the rank and open requests
-- of its next waiter. It lapses unless the process keeps asking.
local PLACE_LAPSES = 600000

-- Returns the line; how many of this process's rank go before it; its own index, if it stands
-- there; and whether any has a better rank.
local function read_line(stored, process, rank, load)
  local line, ahead, standing, outranked = {}, 0, nil, false
  for _, place in ipairs(stored and cmsgpack.unpack(stored) or {}) do
    if place[1] == process then
      standing = #line + 1
      line[standing] = { process, now, rank, load }
    elseif math.abs(now - place[2]) < PLACE_LAPSES then
      line[#line + 1] = place
      local its_rank, its_load = place[3] or 0, place[4] or load
      if its_rank < rank then outranked = true end
      local goes_first = its_load < load or (its_load == load and not standing)
      if its_rank == rank and goes_first then ahead = ahead + 1 end
    end
  end
  return line, ahead, standing, outranked
end

local function set_departure(key, last, interval)
  call('SET', key, pack('<dd', last, now), 'PXAT', deadline(last + interval + 1000000 - now))
end

-- Returns how much of a pause is left, and who caused it. A clock that steps back adds nothing.
local function read_pause(key)
  local stored = call('GET', key)
  if not stored then return 0, 0 end
  local ends, caused_by = unpack_state('<dd', stored)
  return max(0, ends - now - skew), caused_by
end

-- Answers how many departures are granted, the delay and time of the first, the one before, and
-- what `read_pause` returns.
local function grant(claim, ticket)
  local pace_key, slots_key, line_key = own_key(1), own_key(2), own_key(3)
  local departure, stored_line = call('GET', pace_key), call('GET', line_key)
  local last, stamp = 0, 0
  if departure then last, stamp = unpack_state('<dd', departure) end
  local pause, paused_by = read_pause(own_key(4))
  local first = first_departure(claim.interval, last, stamp, now, claim.earliest)
  if pause > 0 then first = max(first, now + pause) end

  -- Each process ahead in the line keeps a turn and a slot for itself.
  local line, ahead, standing, outranked =
    read_line(stored_line, claim.process, claim.rank, claim.load)
  local granted = first + ahead * claim.interval - now <= claim.horizon and claim.wanted or 0
  if outranked or pause > 0 then granted = 0 end
  if claim.in_flight > 0 then
    granted = max(0, min(granted, claim.in_flight - count_leases(slots_key, now) - ahead))
    for number = 0, granted - 1 do lease(slots_key, ticket .. '.' .. number, now) end
  end
  if granted == 0 and claim.wanted > 0 then
    if not standing then line[#line + 1] = { claim.process, now, claim.rank, claim.load } end
  elseif standing then
    table.remove(line, standing)
  end
  if #line > 0 or stored_line then
    call('SET', line_key, cmsgpack.pack(line), 'PXAT', deadline(PLACE_LAPSES))
  end

  if granted > 0 then
    set_departure(pace_key, first + (granted - 1) * claim.interval, claim.interval)
  end
  answer(0, granted, first - now, first, last, pause, paused_by)
end

function operations.claim(claim)
  return function(ticket) grant(claim, ticket) end
end

-- A pause never shortens an earlier one.
function operations.pause(pause)
  return function()
    if pause.length > read_pause(own_key(1)) then
      local state = pack('<dd', now + skew + pause.length, pause.caused_by)
      call('SET', own_key(1), state, 'PXAT', deadline(pause.length))
    end
  end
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

-- Answers for how much longer a subject counts as served. The ticket can lengthen that.
function operations.served()
  return function(ticket)
    local key, length = own_key(1), tonumber(ticket)
    local stored = call('GET', key)
    local left = stored and max(0, unpack_state('<d', stored) - now) or 0
    if length > left then call('SET', key, pack('<d', now + length), 'PXAT', deadline(length)) end
    answer(0, max(left, length))
  end
end
