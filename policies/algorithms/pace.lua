-- The twin of pace.py.
local function first_departure(interval, last, stamp, now, earliest)
  return max(last - max(0, stamp - now) + interval, now + earliest)
end
