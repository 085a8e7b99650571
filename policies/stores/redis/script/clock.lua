-- The time of the call. `now` is Redis's wall clock, which calendars, leases and expiries follow.
-- Rates follow `now + skew`, which never steps back: `skew` is the sum of all backward steps, and
-- a failover to a replica whose clock is behind is one too.

local CLOCK_KEPT_MS = 35 * 24 * 3600 * 1000

local now = tonumber(ARGV[4])
if not now then
  local time = call('TIME')
  now = time[1] * 1000000 + time[2]
end

local skew, created_at = 0, now -- `created_at` changes only if Redis loses its data
do
  local stored = call('GET', KEYS[1])
  if stored then
    local last
    last, skew, created_at = struct.unpack('<ddd', stored)
    if now < last then skew = skew + last - now end
  end
  call('SET', KEYS[1], struct.pack('<ddd', now, skew, created_at), 'PX', CLOCK_KEPT_MS)
end

-- An expiry as Redis takes it. Its clock runs on during a call, and it deletes a key at once for
-- a time that has passed, under operations that have yet to run. So each is a second off at least.
local function deadline(ttl)
  local expiry = now + math.max(ttl, 1000000)
  return string.format('%d', (expiry + -expiry % 1000) / 1000)
end
