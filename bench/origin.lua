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

-- A chat completion: one event to a chunk, and the usage in the last.
function origin.stream(events)
  ngx.header.content_type = "text/event-stream"
  for _ = 2, events do
    ngx.print('data: {"id":"chat-1","object":"chat.completion.chunk","model":"large",'
      .. '"choices":[{"index":0,"delta":{"content":" word"}}],"usage":null}\n\n')
  end
  ngx.print('data: {"choices":[],"usage":{"total_tokens":', events, '}}\n\ndata: [DONE]\n\n')
end

-- Every key is valid, and names a client by its number.
function origin.look_up()
  ngx.req.read_body()
  ngx.header.content_type = "application/json"
  ngx.print('{"client":"client-', ngx.req.get_body_data():match("%d+"), '"}')
end

return origin
