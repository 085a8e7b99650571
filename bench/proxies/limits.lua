-- Runs in nginx: asks Redis about a request's three limits, as a gateway's plugin would.
local port, sha, burst, key_burst, refill_seconds = ...
local bursts = { burst, key_burst, burst }
local redis = require "nginx.redis"

local function connect()
  local client = redis:new()
  assert(client:connect("127.0.0.1", port))
  return client
end

local function buckets()
  local key = ngx.var.http_x_api_key
  return "address:" .. ngx.var.remote_addr, "key:" .. key, "path:" .. key
end

local function answer(client, remaining, wait)
  client:set_keepalive(60000, 4096)
  local header = ngx.header
  header["RateLimit-Limit"] = burst
  header["RateLimit-Remaining"] = remaining
  header["RateLimit-Reset"] = (burst - remaining) * refill_seconds
  if wait > 0 then
    local body = '{"error": "rate_limited"}'
    ngx.status = ngx.HTTP_TOO_MANY_REQUESTS
    header["Retry-After"] = wait
    header["Content-Length"] = #body
    ngx.print(body)
    return ngx.exit(ngx.HTTP_OK)
  end
end

local limits = {}

-- As Kong and APISIX do, it stops at the first limit that refuses.
function limits.call_per_limit()
  local client, fewest, wait = connect(), burst, 0
  for index, bucket in ipairs({ buckets() }) do
    local verdict = assert(client:evalsha(sha, 1, bucket, refill_seconds, bursts[index]))
    fewest, wait = math.min(fewest, verdict[1]), verdict[2]
    if wait > 0 then break end
  end
  return answer(client, fewest, wait)
end

function limits.one_call()
  local client, address, key, path = connect(), buckets()
  local verdict = assert(
    client:evalsha(sha, 3, address, key, path, refill_seconds, burst, key_burst, burst))
  return answer(client, verdict[1], verdict[2])
end

return limits
