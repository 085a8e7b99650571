-- What every algorithm offers. In Redis's Lua a call or a table lookup costs more than the
-- arithmetic, so what bucket.py spreads over methods is one function here, made for one rule:
--
--   step = algorithms[name](rule, room, now)
--   wait, remaining, reset, new_state, ttl = step(state, units, receipt)
--
-- A bucket with more than `room` in use has a `wait`. Otherwise `units`, if given, are added, or
-- given back if negative. `receipt` is when those were charged, or else the ticket of a slot.
-- `remaining` is negative past the capacity.
-- A step stores nothing, for another rule may yet refuse. `ttl` is how long the new state must
-- be kept, or 0 if that has been asked for already. A state begins with the time when that ends.
--
-- An algorithm whose state grows has a key to itself. Its step takes that key in place of a
-- state, and in place of a new one returns a function that saves, if there is anything to save.
local algorithms = {}

local FRESH = '' -- the state of a bucket that has nothing in use
