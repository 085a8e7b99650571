-- Reads and writes one client's account; accounts.py has its fields. Its times are in seconds.

local ISSUED, TIERS, WANTED_DAY, DAYS, OPENED = 1, 2, 3, 4, 5

local function read_account(key)
  return cjson.decode(call('GET', key) or '[0,[],0,[],0]')
end

local function write_account(key, account)
  local days = #account[DAYS]
  -- A usual account can be rebuilt from its rows. One whose day has changed must not be evicted.
  if days > 1 then return call('SET', key, cjson.encode(account)) end
  local kept = (days > 0 and 430 or 62) * 86400 * 1000000
  call('SET', key, cjson.encode(account), 'PXAT', deadline(kept))
end
