-- Runs in Redis: takes a token from every bucket in KEYS, or from none.
-- Returns the fewest tokens left, and the seconds to wait.
-- ARGV is the seconds in which a token comes back, then each bucket's burst.
local refill_seconds = tonumber(ARGV[1])
local time = redis.call("TIME")
local now = time[1] * 1000 + math.floor(time[2] / 1000)
-- A level is kept in milliseconds of refilling: Redis writes whole numbers faster than fractions.
local token = refill_seconds * 1000

local levels, lowest = {}, math.huge
for index, key in ipairs(KEYS) do
  local full = ARGV[index + 1] * token
  local state = redis.call("HMGET", key, "level", "at")
  levels[index] = state[1] and math.min(full, state[1] + now - state[2]) or full
  lowest = math.min(lowest, levels[index])
end
if lowest < token then return { 0, math.ceil((token - lowest) / 1000) } end

for index, key in ipairs(KEYS) do
  local level = levels[index] - token
  redis.call("HSET", key, "level", string.format("%d", level), "at", string.format("%d", now))
  redis.call("PEXPIRE", key, string.format("%d", ARGV[index + 1] * token - level))
end
return { math.floor(lowest / token) - 1, 0 }
