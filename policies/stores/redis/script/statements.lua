-- The twin of `Account.told`. The ticket is a Statement.
function operations.note()
  return function(ticket)
    local tier, issued, day, heard = unpack(cjson.decode(ticket))
    local account = read_account(own_key(1))
    if day > 0 then account[WANTED_DAY] = day end
    if issued >= account[ISSUED] or account[ISSUED] > heard + 60 then
      local tiers = account[TIERS]
      if #tiers == 0 or tiers[#tiers][2] ~= tier then tiers[#tiers + 1] = { heard, tier } end
      if #tiers > 8 then table.remove(tiers, 1) end
      account[ISSUED] = issued
    end
    write_account(own_key(1), account)
  end
end
