#!lua flags=allow-oom
-- A script of its own, for what is done to the record apart from any request.
-- ARGV[1] names the operation, ARGV[2] begins the record's keys, and ARGV[3] is JSON.

local call, STATE_SIZE = redis.call, 24
local record, operations = ARGV[2], {}
local LEASE_MS = 5000

local function ledger_of(period)
  return record .. 'ledger:' .. period
end

-- Each row is its period, its subject, its terms as they were read, its new terms, and its client
-- if that is not the subject. Answers with the terms that stand.
function operations.set_terms(rows)
  local standing = {}
  for index, each in ipairs(rows) do
    local period, subject, expected, terms, client = unpack(each)
    local row = call('HGET', ledger_of(period), subject)
    standing[index] = row and string.sub(row, STATE_SIZE + 1) or terms
    if row and standing[index] == expected and terms ~= expected then
      call('HSET', ledger_of(period), subject, string.sub(row, 1, STATE_SIZE) .. terms)
      standing[index] = terms
    end
    if row and client ~= '' then -- 0.2.0 kept no such list
      local list, ends = record .. 'rows:' .. client, string.match(period, '%d+$')
      if call('ZADD', list, ends, period .. ' ' .. subject) == 1 then
        call('ZADD', record .. 'lists', 'GT', ends, list)
      end
    end
  end
  return standing
end

-- Each is a period and a subject. Answers as listing.lua does.
function operations.read(rows)
  local entries = {}
  for _, each in ipairs(rows) do
    local ledger, subject = ledger_of(each[1]), each[2]
    local row = call('HGET', ledger, subject)
    if row then
      local extra = call('HGET', ledger .. ':extra', subject)
      local late = call('HGET', ledger .. ':late', subject)
      local state, terms = string.sub(row, 1, STATE_SIZE), string.sub(row, STATE_SIZE + 1)
      local family = string.match(each[1], '(.*):')
      for _, value in ipairs({ family, subject, state, extra or 0, terms, late or 0 }) do
        entries[#entries + 1] = value
      end
      entries[#entries + 1] = call('HGET', ledger .. ':reserved', subject) or 0
    end
  end
  return entries
end

-- Each is a period, a subject, and the key of that subject's hash.
function operations.erase(rows)
  local origins = call('HKEYS', record .. 'origins')
  local restarts = call('ZRANGE', record .. 'restarts', 0, -1)
  for _, each in ipairs(rows) do
    local ledger, subject = ledger_of(each[1]), each[2]
    for _, part in ipairs({ '', ':extra', ':late', ':rows', ':reserved' }) do
      call('HDEL', ledger .. part, subject)
    end
    for _, origin in ipairs(origins) do
      call('HDEL', ledger .. ':restored', origin .. ' ' .. subject)
    end
    for _, restart in ipairs(restarts) do call('HDEL', ledger .. ':base:' .. restart, subject) end
    call('UNLINK', each[3])
  end
  return 0
end

-- Each is a client, its account as it was read, the new one, and how long to keep that, or 0 for
-- ever. Answers with the clients whose accounts had changed meanwhile.
function operations.swap_accounts(swaps)
  local changed = {}
  for _, each in ipairs(swaps) do
    local key = record .. 'account:' .. each[1]
    if (call('GET', key) or '') ~= each[2] then
      changed[#changed + 1] = each[1]
    else
      call('SET', key, each[3])
      if each[4] ~= '0' then call('PEXPIRE', key, each[4]) end
    end
  end
  return changed
end

-- Takes or renews the lease, and sets some marks. Answers with all, unless another has the lease.
function operations.lead(given)
  local lease, holder, marks = record .. 'closer', unpack(given)
  -- A process of 0.2.0, which names no gateway, would change final rows and fail to read them.
  local processes = string.sub(record, 1, -#'v2:' - 1) .. 'v1:processes'
  for _, process in ipairs(call('ZRANGE', processes, 0, -1)) do
    if not string.find(process, ' ') then return false end
  end
  if (call('GET', lease) or holder) ~= holder then return false end
  call('SET', lease, holder, 'PX', LEASE_MS)
  for name, value in pairs(marks) do call('HSET', record .. 'marks', name, value) end
  return call('HGETALL', record .. 'marks')
end

return operations[ARGV[1]](cjson.decode(ARGV[3]))
