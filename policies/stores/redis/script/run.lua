-- Runs the call's operations, then saves what they changed.

local kinds = {}
for index = 3, #ARGV - 1 do
  local operation = cjson.decode(ARGV[index])
  operation.run = operations[operation.name]
  for _, bucket in ipairs(operation.buckets or {}) do
    for name, member in pairs(algorithms[bucket.algorithm]) do bucket[name] = member end
  end
  kinds[index - 3] = operation
end

for _, kind in ipairs({ string.byte(ARGV[2], 1, -1) }) do
  kinds[kind].run(kinds[kind])
end

for key, state in pairs(written) do
  if state and expiries[key] then
    call('SET', key, state, 'PXAT', milliseconds(expiries[key]))
  elseif state then
    call('SET', key, state, 'KEEPTTL')
  end
end
return table.concat(reply)
