-- The operations on leases: of slots, and of a process's place in the fleet.

function operations.renew(_, ticket)
  taken = taken + 1
  close(KEYS[taken])
  lease(KEYS[taken], ticket, now)
end

function operations.release(_, ticket)
  taken = taken + 1
  close(KEYS[taken])
  call('ZREM', KEYS[taken], ticket)
end

-- Answers how many processes are alive, and this one's place among them.
function operations.beat(_, process)
  taken = taken + 1
  local key = KEYS[taken]
  lease(key, process, now)
  local alive, place = count_leases(key, now), 0
  for _, other in ipairs(call('ZRANGE', key, 0, -1)) do
    if other < process then place = place + 1 end
  end
  answer(alive, place)
end
