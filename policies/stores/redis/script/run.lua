-- Runs the call's operations.

local runners = {}
for index = 3, #ARGV - 1 do
  local operation = cjson.decode(ARGV[index])
  runners[index - 2] = operations[operation.name](operation)
end

local order = { string.byte(ARGV[2], 1, -1) }
for index = 1, #order do runners[order[index] + 1]() end
return reply
