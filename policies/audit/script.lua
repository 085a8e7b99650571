-- The audit trail is a sorted set whose members are "ID RECORD". All have one score, so they sort
-- by id, which begins with the time. Each claim is a key of its own, and `claim_list` has those
-- keys by when they were written, so that they can be found with no scan. Every key expires.
local trail, claim_list, claim_key = unpack(KEYS)
local entries, replaces, capacity = cjson.decode(ARGV[1]), ARGV[2] == '1', tonumber(ARGV[3])
local kept_ms, claim_kept_ms, new_claim, expected = unpack(ARGV, 4)

if expected then
  local found = redis.call('GET', claim_key) or ''
  if found ~= expected then return {0, found} end
end

-- Remove first: when Redis is out of memory, it allows a script whose first write is a removal.
local now_ms = redis.call('TIME')[1] * 1000
local oldest = (now_ms - kept_ms) * 1000
redis.call('ZREMRANGEBYLEX', trail, '-', '(' .. string.format('%016d', oldest))

for _, entry in ipairs(entries) do
  local id, record = unpack(entry)
  local from, to = '[' .. id .. ' ', '(' .. id .. '!'
  if replaces then redis.call('ZREMRANGEBYLEX', trail, from, to) end
  if record ~= '' and redis.call('ZLEXCOUNT', trail, from, to) == 0 then
    redis.call('ZADD', trail, 0, id .. ' ' .. record)
    redis.call('PEXPIRE', trail, kept_ms)
  end
end

if new_claim == '' then
  redis.call('DEL', claim_key)
  redis.call('ZREM', claim_list, claim_key)
elseif new_claim then
  redis.call('SET', claim_key, new_claim, 'PX', claim_kept_ms)
  redis.call('ZREMRANGEBYSCORE', claim_list, 0, string.format('%d', now_ms - claim_kept_ms - 1000))
  redis.call('ZADD', claim_list, string.format('%d', now_ms), claim_key)
  redis.call('PEXPIRE', claim_list, claim_kept_ms)
end
return {redis.call('ZREMRANGEBYRANK', trail, 0, -capacity - 1)}
