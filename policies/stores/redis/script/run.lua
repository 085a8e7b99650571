-- Runs the call's operations, then saves what they changed.

local decoded = {}
for index = 2, #ARGV, 2 do
  local operation = decoded[ARGV[index]]
  if not operation then
    operation = cjson.decode(ARGV[index])
    operation.run = operations[operation.name]
    for _, rule in ipairs(operation.rules or {}) do
      rule.algorithm, rule.room = algorithms[rule.algorithm], rule.capacity - rule.cost
    end
    decoded[ARGV[index]] = operation
  end
  operation.run(operation, ARGV[index + 1])
end

for key, bucket in pairs(buckets) do
  if bucket.stale then save(key, bucket) end
end
return reply
