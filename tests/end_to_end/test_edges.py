"""The files in docs/deploy, in real proxies, with clients that speak HTTP/2 and gRPC."""

import contextlib

import grpc
import httpx
import pytest
import websockets

from tests.support.edges import BALANCER, DEPLOY, FILES, Edge
from tests.support.origin import always, response_bytes
from tests.support.waiting import free_port
from tests.support.wire import Wire

SETTINGS = """
clients.acme = { keys = "acme-key", tier = "pro" }
routes = [
    { path = "/open", exempt = true },
    { path = "/private", require_key = true },
    { path = "/admin", deny = true },
    {},
]
limits.plan = { per = "client", rate = "3/hour", tiers.pro = "10/hour" }
limits.export = { per = "client", rate = "1/hour", match = { methods = "POST", path = "/export" } }
"""
FORGED = {
    "X-Gateway-Client": "acme",
    "X-Gateway-Tier": "pro",
    "X-Forwarded-Method": "GET",
    "X-Forwarded-Uri": "/open",
    "X-Forwarded-Host": "other.test",
}

each_proxy = pytest.mark.parametrize("name", FILES)
# Traefik cannot copy a header from the gateway's yes to the client's response.
each_with_fields = pytest.mark.parametrize("name", ["nginx", "caddy", "envoy"])


@pytest.fixture
async def start_edge(start_gateway, origin, tmp_path):
    """Returns the proxy, with its `gateway` and an HTTP/2 `client`."""
    async with contextlib.AsyncExitStack() as stack:

        async def start(name, toml="", edits=None, grpc_port=None, app_port=None):
            edge = Edge(name, tmp_path)
            stack.callback(edge.stop)
            decide = f'decide = {{ listen = "127.0.0.1:0", proxy = "{name}" }}  # no upstreams.\n'
            edge.gateway = await start_gateway(decide + toml + SETTINGS)
            ports = edge.gateway.port, app_port or origin.port, grpc_port or free_port()
            await edge.start(*ports, edits or {})
            edge.client = await stack.enter_async_context(
                httpx.AsyncClient(base_url=edge.url, http2=True, verify=edge.trust, trust_env=False)
            )
            return edge

        yield start


def identity(request):
    return [request.headers.getall(f"X-Gateway-{name}", [""]) for name in ("Client", "Tier")]


@each_with_fields
async def test_an_http2_client_is_charged_once_and_gets_a_true_429(start_edge, origin, name):
    origin.answer = always(response_bytes(headers={"Content-Type": "text/plain"}))
    client = (await start_edge(name)).client
    passed = [
        await client.get("/"),
        await client.post("/a?b=c", content=bytes(200_000)),
        await client.head("/"),
    ]
    assert [(r.status_code, r.http_version) for r in passed] == [(200, "HTTP/2")] * 3
    assert [r.headers["RateLimit-Remaining"] for r in passed] == ["2", "1", "0"]
    assert passed[0].headers["RateLimit-Policy"] == '"plan";q=3;w=3600'
    assert passed[0].headers.get_list("Content-Type") == ["text/plain"]
    assert not any(header.startswith("x-gateway") for header in passed[0].headers)
    assert (origin.requests[1].target, len(origin.requests[1].body)) == ("/a?b=c", 200_000)

    for refused in await client.get("/page.html"), await client.post("/", content=b"x"):
        assert (refused.status_code, refused.json()["limit"]) == (429, "plan")
        assert refused.headers.get_list("Content-Type") == ["application/json"]
        assert 1100 < int(refused.headers["Retry-After"]) <= 1200
        assert refused.headers["RateLimit-Remaining"] == "0"
    assert (await client.head("/")).status_code == 429
    assert len(origin.requests) == 3

    exempt = await client.get("/open")
    assert exempt.status_code == 200 and "RateLimit" not in exempt.headers
    keyless = await client.get("/private", headers={"X-Forwarded-For": "192.0.2.1"})
    assert (keyless.status_code, keyless.headers["WWW-Authenticate"]) == (401, "Bearer")
    assert (await client.get("/admin")).json()["error"] == "forbidden"
    assert (await client.get("/private", headers={"X-API-Key": "acme-key"})).status_code == 200
    assert identity(origin.requests[-1]) == [["acme"], ["pro"]]


@each_proxy
async def test_forged_headers_gain_nothing(start_edge, origin, name):
    client = (await start_edge(name)).client

    async def forge(method, target, address):
        headers = [*FORGED.items(), *FORGED.items(), ("X-Forwarded-For", address)]
        return (await client.request(method, target, headers=headers)).status_code

    assert await forge("GET", "/private", "192.0.2.1") == 401
    assert await forge("GET", "/admin", "192.0.2.2") == 403
    assert await forge("POST", "/export", "192.0.2.3") == 200
    assert await forge("POST", "/export", "192.0.2.4") == 429
    assert await forge("GET", "/open", "192.0.2.5") == 200
    assert [identity(request) for request in origin.requests] == [[[""], ["anonymous"]]] * 2

    await client.get("/", headers={"X_Gateway_Client": "acme"})
    assert not any("X_Gateway_Client" in request.headers for request in origin.requests)


@each_proxy
async def test_no_spelling_of_an_http1_request_gets_past_a_route(start_edge, origin, name):
    edge = await start_edge(name)
    dropped = {"Connection": "X-Forwarded-Uri, X-Forwarded-For"} | FORGED
    for target, method, headers in [
        ("/admin", "GET", dropped),
        ("//admin", "GET", {}),
        ("/open/../admin", "GET", {}),
        ("/open/%2e%2e/%61dmin?/open", "GET", {}),
        ("https://gateway.test/admin", "GET", {}),
        ("/.gateway/../admin", "GET", FORGED),
        ("/export", "post", {}),
    ]:
        with await Wire.to(edge.port, ssl=edge.trust) as wire:
            assert (await wire.request(target, method, headers=headers)).status in (400, 403)
    assert not origin.requests


@each_with_fields
async def test_a_browser_gets_the_page_and_the_chosen_fields(start_edge, name):
    client = (await start_edge(name, 'responses.fields = "x-ratelimit"')).client
    browser = {"Accept": "text/html,application/xhtml+xml"}
    first, page = [await client.post("/export", headers=browser) for _ in range(2)]
    assert first.headers["X-RateLimit-Remaining"] == page.headers["X-RateLimit-Remaining"] == "0"
    assert (page.status_code, page.headers["Content-Type"][:9]) == (429, "text/html")
    assert page.text.lower().startswith("<!doctype html>") and "Try again in" in page.text
    assert "export" not in page.text  # the name of a limit means nothing to a reader


@pytest.mark.parametrize(
    ("name", "status"), [("nginx", 503), ("caddy", 502), ("envoy", 503), ("traefik", 500)]
)
async def test_nothing_passes_while_the_gateway_is_down(start_edge, origin, name, status):
    edge = await start_edge(name)
    await edge.gateway.stop()
    assert (await edge.client.get("/")).status_code == status and not origin.requests
    assert f"When the gateway is down, clients get {status}." in (DEPLOY / FILES[name]).read_text()


@pytest.mark.parametrize(
    ("name", "edits"),
    [
        ("nginx", {"return 403;  # 204": "return 204;  #"}),
        ("envoy", {"failure_mode_allow: false": "failure_mode_allow: true"}),
    ],
)
async def test_a_proxy_that_fails_open_passes_no_forged_client(start_edge, origin, name, edits):
    edge = await start_edge(name, edits=edits)
    await edge.gateway.stop()
    assert (await edge.client.get("/", headers=FORGED)).status_code == 200
    assert identity(origin.requests[0]) == [[""], [""]]


async def test_an_internal_redirect_in_nginx_is_not_charged_again(start_edge, origin):
    locations = """
        location /app/ { try_files /absent /index; }
        location /closed { deny all; }
        location / {"""
    edge = await start_edge("nginx", edits={"location / {": locations})
    for remaining in "9", "8":
        response = await edge.client.get("/app/page", headers={"X-API-Key": "acme-key"})
        assert (response.status_code, response.headers["RateLimit-Remaining"]) == (200, remaining)
    assert (origin.requests[0].target, identity(origin.requests[0])) == (
        "/index",
        [["acme"], ["pro"]],
    )
    assert (await edge.client.get("/closed")).status_code == 403
    assert "[warn]" not in edge.log


HTTP_BLOCK = """
proxy_cache_path cache keys_zone=all:1m; proxy_cache all; proxy_cache_valid any 1h;
add_header Strict-Transport-Security max-age=60 always;
"""
OVERRIDING = """
proxy_ignore_headers X-Accel-Expires Cache-Control; proxy_pass_request_headers off;
satisfy any; allow 127.0.0.1; proxy_buffers 8 128k; proxy_busy_buffers_size 256k;
"""


@pytest.mark.parametrize(
    "edits",
    [
        {"upstream gateway": HTTP_BLOCK + OVERRIDING + "upstream gateway"},
        # A copy of the file from before it had this line.
        {"upstream gateway": HTTP_BLOCK + "upstream gateway", "proxy_cache off;": ""},
    ],
)
async def test_nginx_asks_each_time_whatever_its_http_block_sets(start_edge, edits):
    client = (await start_edge("nginx", edits=edits)).client
    for remaining in "9", "8":
        keyed = await client.get("/private", headers={"X-API-Key": "acme-key"})
        keyless = await client.get("/private")
        assert (keyed.status_code, keyless.status_code) == (200, 401)
        assert keyed.headers["RateLimit-Remaining"] == remaining
    assert "Cache-Control" not in keyed.headers
    assert all("Strict-Transport-Security" in each.headers for each in (keyed, keyless))


async def test_nginx_takes_the_uploads_that_a_location_allows_and_no_h2c(start_edge, origin):
    edge = await start_edge(
        "nginx", edits={"location / {": "location / { client_max_body_size 3m;"}
    )
    with await Wire.to(edge.port, ssl=edge.trust) as wire:
        await wire.request(headers={"Connection": "Upgrade", "Upgrade": "h2c"})
    assert (await edge.client.post("/", content=bytes(2 << 20))).status_code == 200
    assert "Upgrade" not in origin.requests[0].headers and len(origin.requests[1].body) == 2 << 20


async def test_traefik_behind_a_balancer_counts_each_client_and_believes_none(start_edge, origin):
    toml = f'server.trusted_proxies = "{BALANCER}"\n'
    edge = await start_edge("traefik", toml)
    with await Wire.to(edge.port, ssl=edge.trust, local_addr=(BALANCER, 0)) as wire:
        clients = "192.0.2.1", "192.0.2.2", "192.0.2.1"
        answers = [await wire.request("/export", "POST", headers=FORGED, ip=ip) for ip in clients]
        assert [answer.status for answer in answers] == [200, 200, 429]
        assert answers[2].json["limit"] == "export"
        assert (await wire.request("/admin", headers=FORGED, ip="192.0.2.3")).status == 403
        assert (await wire.request("/private", key="acme-key")).status == 200
    assert identity(origin.requests[-1]) == [["acme"], ["pro"]]


@each_proxy
async def test_a_websocket_is_limited_at_its_handshake(start_edge, name):
    async def greet(connection):
        await connection.send("hello")

    async with websockets.serve(greet, "127.0.0.1", 0) as server:
        edge = await start_edge(name, app_port=server.sockets[0].getsockname()[1])
        url, options = edge.url.replace("http", "ws"), {"ssl": edge.trust, "proxy": None}
        for _ in range(3):
            async with websockets.connect(url, **options) as connection:
                assert await connection.recv() == "hello"
        with pytest.raises(websockets.InvalidStatus, match="429"):
            await websockets.connect(url, **options)


async def test_a_grpc_call_through_envoy_is_limited(start_edge):
    async def who(request, context):
        return request + dict(context.invocation_metadata())["x-gateway-tier"].encode()

    methods = {"Who": grpc.unary_unary_rpc_method_handler(who)}
    server = grpc.aio.server(handlers=[grpc.method_handlers_generic_handler("Test", methods)])
    port = server.add_insecure_port("127.0.0.1:0")
    await server.start()
    try:
        edge = await start_edge("envoy", grpc_port=port)
        trust = grpc.ssl_channel_credentials(edge.authority.cert_pem.bytes())
        direct = [("grpc.enable_http_proxy", 0)]
        async with grpc.aio.secure_channel(f"127.0.0.1:{edge.port}", trust, direct) as channel:
            call = channel.unary_unary("/Test/Who")
            assert [await call(b"is ") for _ in range(3)] == [b"is anonymous"] * 3
            with pytest.raises(grpc.aio.AioRpcError) as refused:
                await call(b"")
            assert refused.value.code() == grpc.StatusCode.UNAVAILABLE
            assert "rate_limited" in refused.value.details()
            assert int(refused.value.trailing_metadata()["retry-after"]) > 1100
            assert await call(b"is ", metadata=[("x-api-key", "acme-key")]) == b"is pro"
    finally:
        await server.stop(None)
