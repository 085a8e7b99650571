#!lua
-- A script of its own, which a process runs before its first call on each connection.
--
-- A restart or a failover ends every connection, so whoever comes back first notes the gap since
-- the last call that this Redis knows of. A call that was answered inside a gap has been lost.
--
-- ARGV[1] is when the process's last answered call ran, and ARGV[2] the time, or empty for Redis's
-- own. The answer is how far Redis has gone back from that call, or 0.

local clock, gaps = unpack(KEYS)
local MOST_GAPS, GAPS_KEPT_MS = 1000, 24 * 3600 * 1000
local SERVER_KEPT_MS, RESTARTS_KEPT_MS = 400 * GAPS_KEPT_MS, 7 * GAPS_KEPT_MS

local answered, now = tonumber(ARGV[1]), tonumber(ARGV[2])
if not now then
  local time = redis.call('TIME')
  now = time[1] * 1000000 + time[2]
end

local stored = redis.call('GET', clock)
if stored then -- each gap is its start, scored by its end
  redis.call('ZADD', gaps, now, string.format('%d', struct.unpack('<d', stored)))
  redis.call('ZREMRANGEBYRANK', gaps, 0, -MOST_GAPS - 1)
  redis.call('PEXPIRE', gaps, GAPS_KEPT_MS)
end

-- A gap in which the server changed is a restart, whoever lost a call in it; see restarts.lua.
local info = redis.pcall('INFO', 'server')
local run = type(info) == 'string' and string.match(info, 'run_id:(%x+)')
local fleet = string.sub(clock, 1, -#'clock' - 1)
local record = string.sub(fleet, 1, -#'v1:fleet:' - 1) .. 'v2:'
-- A cluster refuses this while it is moving the key.
local earlier = run and redis.pcall('SET', fleet .. 'server', run, 'GET', 'PX', SERVER_KEPT_MS)
local is_another = type(earlier) == 'string' and earlier ~= run
if stored and is_another and redis.call('EXISTS', record .. 'ledgers') == 1 then
  local restarts = record .. 'restarts'
  redis.call('ZREMRANGEBYSCORE', restarts, 0, now - RESTARTS_KEPT_MS * 1000)
  redis.call('ZADD', restarts, now, string.format('%d', struct.unpack('<d', stored)))
  redis.call('PEXPIRE', restarts, RESTARTS_KEPT_MS)
  redis.call('SETRANGE', clock, 24, struct.pack('<d', now))
end

local start = redis.call('ZRANGEBYSCORE', gaps, '(' .. ARGV[1], '+inf', 'LIMIT', 0, 1)[1]
return start and math.max(0, answered - start) or 0
