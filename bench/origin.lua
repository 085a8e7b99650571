-- The origin's answers that nginx cannot give by itself.
local origin = {}

-- Answers only after the whole body: `return` would answer first, and cut an upload short.
function origin.read_all(page)
  local left = tonumber(ngx.var.content_length)
  local body = assert(ngx.req.socket())
  while left > 0 do
    local piece = body:receive(math.min(left, 65536))
    if not piece then return ngx.exit(ngx.HTTP_BAD_REQUEST) end
    left = left - #piece
  end
  ngx.header.content_length = #page
  ngx.print(page)
end

-- A chat completion: one event to a chunk, and the usage in the last. The query may give the
-- number of `events`, and ask for a `pause` in seconds after each.
function origin.stream(usual)
  local events, pause = tonumber(ngx.var.arg_events or usual), tonumber(ngx.var.arg_pause)
  ngx.req.read_body()
  ngx.header.content_type = "text/event-stream"
  for _ = 2, events do
    ngx.print('data: {"id":"chat-1","object":"chat.completion.chunk","model":"large",'
      .. '"choices":[{"index":0,"delta":{"content":" word"}}],"usage":null}\n\n')
    if pause then
      ngx.flush(true)
      ngx.sleep(pause)
    end
  end
  ngx.print('data: {"id":"chat-1","object":"chat.completion.chunk","model":"large","choices":[],',
    '"usage":{"prompt_tokens":0,"completion_tokens":', events, ',"total_tokens":', events, '}}\n\n',
    'data: [DONE]\n\n')
end

-- Vectors of 1,536 numbers, with the usage after them.
local embeddings
function origin.embed(mebibytes)
  if not embeddings then
    local numbers, items = {}, {}
    for n = 1, 1536 do numbers[n] = string.format("%.9f", math.sin(n) / 20) end
    local vector = table.concat(numbers, ",")
    for n = 1, math.ceil(mebibytes * 2 ^ 20 / #vector) do
      items[n] = string.format('{"object":"embedding","index":%d,"embedding":[%s]}', n - 1, vector)
    end
    embeddings = '{"object":"list","data":[' .. table.concat(items, ",")
      .. '],"model":"large","usage":{"prompt_tokens":200,"total_tokens":200}}'
  end
  ngx.req.read_body()
  ngx.header.content_type = "application/json"
  ngx.header.content_length = #embeddings
  ngx.print(embeddings)
end

-- Every key is valid, and names a client by its number.
function origin.look_up()
  ngx.req.read_body()
  ngx.header.content_type = "application/json"
  ngx.print('{"client":"client-', ngx.req.get_body_data():match("%d+"), '"}')
end

return origin
