-- The operations on leases: of slots, and of a process's membership of the fleet.

function operations.renew()
  return function(ticket) lease(own_key(1), ticket, now) end
end

-- A member is a process's id, and then its gateway's label; see members.py.
local function split_member(member)
  return string.match(member, '^(%S*) ?(.*)$')
end

-- Answers how many processes are alive, this one's index among them, and when Redis's data began.
function operations.heartbeat()
  return function(member)
    local key, labels = own_key(1), own_key(2)
    local id, label = split_member(member)
    count_leases(key, now)
    local alive, index, any_unlabelled = 1, 0, false
    for _, other in ipairs(call('ZRANGE', key, 0, -1)) do
      local other_id, other_label = split_member(other)
      if other_id ~= id then
        alive = alive + 1
        if other_id < id then index = index + 1 end
        if other_label == '' then any_unlabelled = true end
      elseif other ~= member then -- its configuration has changed
        call('ZREM', key, other)
        call('ZREM', labels, other_label)
      end
    end
    lease(key, member, now)
    if any_unlabelled then
      call('ZADD', labels, now + 1000 * LEASE_MS, label)
      call('PEXPIRE', labels, 2 * LEASE_MS)
    end
    answer(0, alive, index, created_at)
  end
end

function operations.leave()
  return function(member)
    local key, id = own_key(1), split_member(member)
    for _, other in ipairs(call('ZRANGE', key, 0, -1)) do
      local other_id, label = split_member(other)
      if other_id == id then
        call('ZREM', key, other)
        call('ZREM', own_key(2), label)
      end
    end
  end
end
