-- One call carries many operations, each run alone and in order at one instant.
--
-- ARGV[1] is the time, or empty for Redis's own. ARGV[2] has a byte for each operation, which
-- picks its JSON among the next arguments. The last argument is their tickets, one to a line.
-- Operations take their keys and tickets in turn, and add their numbers to one packed reply.

local call, format = redis.call, string.format
local KEYS = KEYS

local now = tonumber(ARGV[1])
if not now then
  local time = call('TIME')
  now = time[1] * 1000000 + time[2]
end

local operations = {}
local taken = 0 -- how many of KEYS earlier operations have used
local next_ticket = string.gmatch(ARGV[#ARGV], '[^\n]+')
local reply = {}

local function answer(...)
  reply[#reply + 1] = pack('<' .. string.rep('i8', select('#', ...)), ...)
end

-- Each key is read once and written once, however many operations of this call share it.
local found = call('MGET', unpack(KEYS, 1, min(#KEYS, 4000))) -- by a key's place in KEYS
for place = 4001, #KEYS do -- unpack takes only so many
  found[place] = call('MGET', KEYS[place])[1]
end
local written = {} -- by key: its new state, or false if it was deleted
local expiries = {} -- by key: its new expiry, if that has moved

local function state_at(place)
  local state = written[KEYS[place]]
  if state == nil then return found[place] end
  return state
end

local function delete(key)
  written[key] = false
  call('DEL', key)
end

local function milliseconds(time)
  return format('%d', (time + -time % 1000) / 1000)
end
