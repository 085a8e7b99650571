-- The twin of pace.py.
local GRANT_AHEAD = 50000

local function first_departure(interval, last, stamp, now, earliest)
  return max(last - max(0, stamp - now) + interval, now + earliest)
end
