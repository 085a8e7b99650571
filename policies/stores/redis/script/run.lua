-- Runs the call's operations. One that raises an error fails alone.
--
-- The reply is the call's number, the last error if any, a newline, and then 64-bit integers. An
-- operation's last is the time; negated if it refuses, and 0 if it failed.

local function describe(problem)
  return string.gsub(type(problem) == 'table' and problem.err or tostring(problem), '\n', ' ')
end

local described, failure = {}, ''
for index = 6, #ARGV - 1 do
  local operation = cjson.decode(ARGV[index])
  if not operations[operation.name] then rare_operations() end
  if not operations[operation.name] then quotas().edits() end
  local built, run = pcall(operations[operation.name], operation)
  operation.run = built and run or function() error(run, 0) end
  described[index - 6] = operation
end

local order, pcall = { string.byte(ARGV[5], 1, -1) }, pcall
local next_ticket = string.gmatch(ARGV[#ARGV], '[^\n]+')
for index = 1, #order do
  local operation = described[order[index]]
  local last = replied + operation.width
  -- A missing number would fail the whole call, after its writes. An admission omits none.
  if not operation.groups then
    for at = replied + 1, last do reply[at] = 0 end
  end
  local ran, refused = pcall(operation.run, operation.ticketed and next_ticket())
  if ran then
    reply[last] = refused and -now or now
  else
    failure = describe(refused)
    for at = replied + 1, last do reply[at] = 0 end
  end
  taken, replied = taken + operation.keys, last
end

-- The counts themselves are stored, so the record can catch up. See RECORD_BEHIND in ledger.py.
if save_rows then
  local saved, problem = pcall(save_rows)
  if not saved and failure == '' then failure = 'the record is behind: ' .. describe(problem) end
end

local parts = { pack('<d', ARGV[2]), failure, '\n' }
for from = 1, replied, 4000 do -- unpack takes fewer than 8,000
  local to = min(from + 3999, replied)
  parts[#parts + 1] = pack('<' .. string.rep('i8', to - from + 1), unpack(reply, from, to))
end
local packed = table.concat(parts)
call('HSET', KEYS[2], ARGV[1], packed)
call('PEXPIRE', KEYS[2], ARGV[3])
return packed
