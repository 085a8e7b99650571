-- Charges that are partly on lease; see `Lease` in model.py.
--
-- RECORD.reservations has each lease's id by its end, and RECORD.reservations:charges what ending
-- it gives back. LEDGER:reserved has the whole of the open ones by subject, for readers to subtract.

local SUBJECTS = string.sub(KEYS[1], 1, -#'fleet:clock' - 1)
local RECORD = string.sub(SUBJECTS, 1, -#'v1:' - 1) .. 'v2:'
local ENDS, CHARGES = RECORD .. 'reservations', RECORD .. 'reservations:charges'
local RESERVED_FOR, ENDED_AT_ONCE = 15 * 1000000, 200

-- JSON would lose the last digits of a number.
local function digits(number)
  return string.format('%d', number)
end

-- As `admit`, for requests with costs of their own. Each of `leased` is a rule's index, and the
-- operation that adjusts it. The ticket has the slots' ticket and the costs, and then any lease's
-- id and its units for each of `leased`. So such requests share one description.
function operations.reserve(operation)
  local keys, rules = {}, {}
  for number, group in ipairs(operation.groups) do
    for _, rule in ipairs(group) do keys[rule.index], rules[rule.index] = number, rule end
  end
  return function(ticket)
    local slots, costs, id, leased_units = unpack(cjson.decode(ticket))
    for index, cost in ipairs(costs) do rules[index - 1].cost = cost end
    local refused = operations.admit(operation)(slots)
    if refused or not id then return refused end
    local charges = {}
    for number, each in ipairs(operation.leased) do
      local index, adjustment, units = each[1], each[2], leased_units[number]
      local rule, key, at = rules[index], own_key(keys[index]), replied + 3 * index
      if reply[at + 1] == 0 then
        local charge = { adjustment, key, string.format('[%d,%d]', -units, now) }
        if rule.boundaries then
          charge[4] = string.format('%sledger:%s:%d:reserved', RECORD, rule.field, now + reply[at + 3])
          charge[5] = digits(-rule.cost)
          call('HINCRBY', charge[4], string.sub(key, #SUBJECTS + 1), digits(rule.cost))
        end
        charges[#charges + 1] = charge
      end
    end
    call('HSET', CHARGES, id, cjson.encode(charges))
    call('ZADD', ENDS, digits(now + RESERVED_FOR), id)
  end
end

local adjusters = {} -- by description, which most of a call's leases share

local function end_lease(id)
  local charges = cjson.decode(call('HGET', CHARGES, id) or '[]')
  call('ZREM', ENDS, id)
  call('HDEL', CHARGES, id)
  for _, charge in ipairs(charges) do
    local adjustment, key, refund, reserved, change = unpack(charge)
    local subject = string.sub(key, #SUBJECTS + 1)
    local ends = reserved and tonumber(string.match(reserved, '(%d+):reserved$'))
    if ends and ends <= now and ends <= tonumber(call('HGET', RECORD .. 'marks', 'final') or 0) then
      -- The row became final without this charge, and stays so. What lasts of it is late.
      local units, charged_at = unpack(cjson.decode(refund))
      refund = string.format('[%d,%d]', units - change, charged_at)
    elseif reserved and call('HINCRBY', reserved, subject, change) <= 0 then
      call('HDEL', reserved, subject)
    end
    adjusters[adjustment] = adjusters[adjustment] or operations.adjust(cjson.decode(adjustment))
    adjusters[adjustment](refund, key)
  end
end

-- However often it is sent, and whether or not the lease has run out, the units go back once.
function operations.end_lease()
  return end_lease
end

-- Renews the leases in the ticket, and ends those that have run out. Answers if there are more.
function operations.keep_leases()
  return function(ticket)
    for _, id in ipairs(cjson.decode(ticket)) do
      call('ZADD', ENDS, 'XX', digits(now + RESERVED_FOR), id)
    end
    local lapsed = call('ZRANGEBYSCORE', ENDS, 0, digits(now), 'LIMIT', 0, ENDED_AT_ONCE)
    -- One that ends too far ahead was renewed before the clock stepped back.
    if #lapsed == 0 then
      lapsed = call('ZRANGEBYSCORE', ENDS, digits(now + 5 * RESERVED_FOR), '+inf', 'LIMIT', 0, ENDED_AT_ONCE)
    end
    for _, id in ipairs(lapsed) do end_lease(id) end
    answer(0, #lapsed == ENDED_AT_ONCE and 1 or 0, 0)
  end
end
