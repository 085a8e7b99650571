-- Runs in Redis: takes a token from every bucket in KEYS, or from none.
-- Returns the fewest tokens left, and the seconds to wait.
local burst, refill_seconds = tonumber(ARGV[1]), tonumber(ARGV[2])
local time = redis.call("TIME")
local now = time[1] * 1000 + math.floor(time[2] / 1000)
-- A level is kept in milliseconds of refilling: Redis writes whole numbers faster than fractions.
local token = refill_seconds * 1000
local full = burst * token

local levels, lowest = {}, full
for index, key in ipairs(KEYS) do
  local state = redis.call("HMGET", key, "level", "at")
  levels[index] = state[1] and math.min(full, state[1] + now - state[2]) or full
  lowest = math.min(lowest, levels[index])
end
if lowest < token then return { 0, math.ceil((token - lowest) / 1000) } end

for index, key in ipairs(KEYS) do
  local level = levels[index] - token
  redis.call("HSET", key, "level", string.format("%d", level), "at", string.format("%d", now))
  redis.call("PEXPIRE", key, string.format("%d", full - level))
end
return { math.floor(lowest / token) - 1, 0 }
