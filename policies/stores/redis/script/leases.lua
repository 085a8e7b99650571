-- The operations on leases: of slots, and of a process's place in the fleet.

function operations.renew()
  taken = taken + 1
  lease(KEYS[taken], next_ticket(), now)
end

function operations.release()
  taken = taken + 1
  call('ZREM', KEYS[taken], next_ticket())
end

-- Answers how many processes are alive, and this one's place among them.
function operations.beat()
  taken = taken + 1
  local key, process = KEYS[taken], next_ticket()
  lease(key, process, now)
  local alive, place = count_leases(key, now), 0
  for _, other in ipairs(call('ZRANGE', key, 0, -1)) do
    if other < process then place = place + 1 end
  end
  answer(alive, place)
end
