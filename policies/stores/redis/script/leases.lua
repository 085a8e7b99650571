-- The operations on leases: of slots, and of a process's place in the fleet.

function operations.renew()
  return function() lease(next_key(), next_ticket(), now) end
end

function operations.release()
  return function() call('ZREM', next_key(), next_ticket()) end
end

-- Answers how many processes are alive, and this one's place among them.
function operations.beat()
  return function()
    local key, process = next_key(), next_ticket()
    lease(key, process, now)
    local alive, place = count_leases(key, now), 0
    for _, other in ipairs(call('ZRANGE', key, 0, -1)) do
      if other < process then place = place + 1 end
    end
    answer(alive, place)
  end
end
