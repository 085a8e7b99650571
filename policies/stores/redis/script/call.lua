-- One call carries many operations, each run alone and in order at one instant.
--
-- KEYS[1] is the fleet's clock, and KEYS[2] the sender's hash of replies. The operations' follow.
-- ARGV[1] to ARGV[3] are the call's field in that hash, its number, and the hash's lifetime in ms.
-- ARGV[4] is the time, or empty for Redis's own.
-- ARGV[5] has a byte for each operation, which picks its JSON among the next arguments.
-- The last argument is their tickets, one to a line.

local call, KEYS = redis.call, KEYS

-- A call runs once, however often it is sent. Its reply is kept until a later one takes its field.
local kept = call('HGET', KEYS[2], ARGV[1])
if kept and struct.unpack('<d', kept) >= tonumber(ARGV[2]) then return kept end

-- Each takes an operation's description, and returns the function that runs it. That function
-- takes a ticket, and returns true if it refuses.
local operations = {}

-- How many of KEYS, and how many of the reply's numbers, belong to earlier operations.
local taken, replied, reply = 2, 0, {}

local save_rows -- ledger.lua sets it, if the call meets a quota
