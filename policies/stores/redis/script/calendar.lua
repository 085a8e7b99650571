-- The twin of periods.py. Lua has no time zones, so a recorded quota's rule brings its `zone`: the
-- offset of its midnights in seconds, and then each date on which that changes, with the new one.
-- A date is a number of days since 1970.

local DAY = 86400 * 1000000

local function midnight(zone, date)
  local offset = zone[1]
  for index = 2, #zone, 2 do
    if zone[index] <= date then offset = zone[index + 1] end
  end
  return date * DAY - offset * 1000000
end

-- Months count from the year 0. Years that begin in March have their leap day last.
local function first_of(month)
  local year, since_march = floor((month - 2) / 12), (month - 2) % 12
  local leap_days = floor(year / 4) - floor(year / 100) + floor(year / 400)
  return 365 * year + leap_days + floor((153 * since_march + 2) / 5) - 719468
end

local function billing_date(month, day)
  return min(first_of(month) + day, first_of(month + 1)) - 1
end

-- The start and the end of the period that holds `time`, if its months begin on this day.
local function period_at(rule, day, time)
  if type(rule.zone) == 'string' then rule.zone = cjson.decode(rule.zone) end
  local zone, unit, today = rule.zone, string.match(rule.field, '%l+$'), floor(time / DAY) + 1
  while midnight(zone, today) > time do today = today - 1 end
  local first, following = today, today + 1
  if unit == 'week' then
    first = today - (today + 3) % 7
    following = first + 7
  elseif unit == 'month' then
    local month = 1970 * 12 + floor(today / 30.436875) + 1
    while billing_date(month, day) > today do month = month - 1 end
    first, following = billing_date(month, day), billing_date(month + 1, day)
  end
  return midnight(zone, first), midnight(zone, following)
end
