-- Lua's numbers are doubles, exact only below 2^53. Python needs no twin of this file.

local floor, ceil, max, min = math.floor, math.ceil, math.max, math.min
local pack, unpack_state, unpack = struct.pack, struct.unpack, unpack
local EXACT = 2 ^ 52

-- The quotient and remainder of a * b / c, even where a * b itself would not be exact.
local function muldiv(a, b, c)
  local product = a * b
  if product < EXACT then
    local remainder = product % c
    return (product - remainder) / c, remainder
  end
  local quotient, remainder = 0, 0
  local step_quotient = floor(a / c)
  local step_remainder = a - step_quotient * c
  while b > 0 do
    if b % 2 == 1 then
      quotient, remainder = quotient + step_quotient, remainder + step_remainder
      if remainder >= c then quotient, remainder = quotient + 1, remainder - c end
    end
    b = floor(b / 2)
    step_quotient, step_remainder = step_quotient * 2, step_remainder * 2
    if step_remainder >= c then
      step_quotient, step_remainder = step_quotient + 1, step_remainder - c
    end
  end
  return quotient, remainder
end
