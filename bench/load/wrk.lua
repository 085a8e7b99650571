-- Sends a file's ready-made requests in turn; each ends with a NUL.
-- Given a count as well, it stops after that many responses.
local requests, position

function init(args)
  requests = assert(io.open(args[1], "rb")):read("*a")
  -- A run that cannot reach every caller should not meet the same ones as the last.
  math.randomseed(os.time())
  position = requests:find("\0", math.random(#requests), true) + 1

  local wanted, answered, errors = tonumber(args[2]), 0, 0
  if not wanted then return end  -- a timed run has no `response`, which would slow wrk
  function response(status)
    answered = answered + 1
    if status >= 400 then errors = errors + 1 end
    if answered == wanted then
      print(string.format('{"responses": %d, "error_statuses": %d}', answered, errors))
      os.exit(0)
    end
  end
end

function request()
  if position > #requests then position = 1 end
  local first = position
  position = requests:find("\0", first, true) + 1
  return requests:sub(first, position - 2)
end

function done(summary, latency)
  local errors = summary.errors
  print(string.format(
    '{"responses": %d, "error_statuses": %d, "broken": %d, "seconds": %f,'
      .. ' "median_us": %d, "p99_us": %d}',
    summary.requests, errors.status, errors.connect + errors.read + errors.write + errors.timeout,
    summary.duration / 1e6, latency:percentile(50), latency:percentile(99)))
end
