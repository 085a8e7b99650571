-- The twin of fixed_window.py. Lua has no time zones, so a quota's rule brings its boundaries.
-- A negative stamp says that the period depends on the client's account; see `is_usual`.
function algorithms.fixed_window(rule, room, now)
  local period, capacity = rule.period, rule.capacity

  local function window_end(time)
    local origin = 0
    for _, boundary in ipairs(rule.boundaries or {}) do
      if boundary > time then return boundary end
      origin = boundary
    end
    return time - (time - origin) % period + period
  end
  local present_end = window_end(now)

  return function(state, units, charged_at)
    local stamp, stored_end, used, ends = now, 0, 0, present_end
    if state ~= FRESH then stored_end, stamp, used = unpack_state('<ddd', state) end
    if stored_end <= now then stamp, used = now, 0 elseif stamp < 0 then stamp = -stamp end
    if stamp > now then ends = window_end(stamp) else stamp = now end
    if used > 0 and rule.day == 0 then ends = stored_end end

    local wait, changed = 0, used > 0 and stored_end ~= ends
    if used > room then
      wait = ends - now
    elseif units then
      if units >= 0 or window_end(charged_at) == ends then used = used + units end
      changed = true
    end
    if used <= 0 then return wait, capacity, 0, changed and FRESH or state, 0 end

    local remaining = capacity - used
    if not changed then return wait, remaining, ends - now, state, 0 end
    local ttl = stored_end == ends and 0 or ends - now
    if rule.changed_day then stamp = -stamp end
    return wait, remaining, ends - now, pack('<ddd', ends, stamp, used), ttl
  end
end
