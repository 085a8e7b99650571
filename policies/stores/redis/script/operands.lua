-- How an operation finds its keys and gives its answer.

local function own_key(number)
  return KEYS[taken + number]
end

-- Sets the running operation's numbers, after the first `skipped`.
local function answer(skipped, ...)
  for index, number in ipairs({ ... }) do reply[replied + skipped + index] = number end
end
