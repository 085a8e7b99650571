-- One call carries many operations, each run alone and in order at one instant.
--
-- ARGV[1] is the time, or empty for Redis's own. ARGV[2] has a byte for each operation, which
-- picks its JSON among the next arguments. The last argument is their tickets, one to a line.
-- Operations take their keys and tickets in turn, and add their numbers to one reply.

local call, KEYS = redis.call, KEYS

local now = tonumber(ARGV[1])
if not now then
  local time = call('TIME')
  now = time[1] * 1000000 + time[2]
end

-- Each takes an operation's description, and returns the function that runs it.
local operations = {}

local taken = 0 -- how many of KEYS earlier operations have used
local next_ticket = string.gmatch(ARGV[#ARGV], '[^\n]+')
local reply, replied = {}, 0

local function next_key()
  taken = taken + 1
  return KEYS[taken]
end

local function answer(...)
  for _, number in ipairs({ ... }) do
    replied = replied + 1
    reply[replied] = number
  end
end
