-- The time of the call. `now` is Redis's wall clock, which calendars, leases and expiries follow.
-- Rates follow `now + skew`, which never steps back: `skew` is the sum of all backward steps, and
-- a failover to a replica whose clock is behind is one too.

local CLOCK_KEPT_MS = 35 * 24 * 3600 * 1000

local now = tonumber(ARGV[4])
if not now then
  local time = call('TIME')
  now = time[1] * 1000000 + time[2]
end

-- `created_at` is when Redis was found empty, or 0 if that was forgotten in an eviction.
-- `restarted_at` is when it last came back with its data, if resume.lua has noted that.
local skew, created_at, restarted_at = 0, now, 0
do
  local stored = call('GET', KEYS[1])
  if stored then
    local last
    last, skew, created_at = struct.unpack('<ddd', stored)
    if #stored > 24 then restarted_at = struct.unpack('<d', stored, 25) end
    if now < last then skew = skew + last - now end
  else
    local namespace = string.sub(KEYS[1], 1, -#'v1:fleet:clock' - 1)
    -- Only calls write these, so if one is left then Redis was not emptied.
    if call('EXISTS', KEYS[2], namespace .. 'v1:processes', namespace .. 'v2:ledgers') > 0 then
      created_at = 0
    end
  end
  call('SET', KEYS[1], struct.pack('<dddd', now, skew, created_at, restarted_at), 'PX', CLOCK_KEPT_MS)
end

-- An expiry as Redis takes it. Its clock runs on during a call, and it deletes a key at once for
-- a time that has passed, under operations that have yet to run. So each is a second off at least.
local function deadline(ttl)
  local expiry = now + math.max(ttl, 1000000)
  return string.format('%d', (expiry + -expiry % 1000) / 1000)
end
