-- The operations on leases: of slots, and of a process's membership of the fleet.

function operations.renew()
  return function(ticket) lease(own_key(1), ticket, now) end
end

-- Answers how many processes are alive, this one's index among them, when Redis's data began, and
-- how many of the processes keep no record of quotas.
function operations.heartbeat()
  return function(process)
    local key = own_key(1)
    lease(key, process, now)
    local alive, index, older = count_leases(key, now), 0, 0
    for _, other in ipairs(call('ZRANGE', key, 0, -1)) do
      if other < process then index = index + 1 end
      if not string.find(other, '/', 1, true) then older = older + 1 end
    end
    answer(0, alive, index, created_at, older)
  end
end
