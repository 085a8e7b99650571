"""Generated paths, sent to real servers that each read them in their own way."""

import asyncio
import contextlib
import logging
import os
import random
import shutil
import socket
import subprocess
import threading

import fastapi
import flask
import pytest
import uvicorn
from werkzeug.serving import make_server

from tests.support.waiting import free_port, until
from tests.support.wire import Wire

SERVERS = ("nginx", "caddy", "flask", "fastapi")
PROTECTED = ["/admin/**", "/login", "/users/*/delete", "/**/*.php"]
# Each rule has a host of its own, and gives its status to all that it applies to.
RULES = {"key": 401, "deny": 403, "limit": 429, "unless": 429, "exempt": 429}
SETTINGS = f"""
clients.acme.keys = "acme-key"
decide = {{ listen = "127.0.0.1:$DECIDE", proxy = "caddy" }}
routes = [
    {{ host = "key.*", path = {PROTECTED}, require_key = true, upstream = "nginx" }},
    {{ host = "deny.*", path = {PROTECTED}, deny = true }},
    $ROUTES
]
[limits]
limit = {{ per = "global", rate = "1/day", match = {{ host = "limit.*", path = {PROTECTED} }} }}
unless = {{ per = "global", rate = "1/day", match.host = "unless.*", unless.path = "/free/**" }}
exempt = {{ per = "global", rate = "1/day", match.host = "exempt.*" }}
[upstreams]
"""
ROUTES = """
    {{ host = "exempt.{0}", path = "/free/**", exempt = true, upstream = "{0}" }},
    {{ host = "*.{0}", upstream = "{0}" }},
"""
NGINX = r"""
daemon off; master_process off; pid nginx.pid; error_log stderr crit; events {}
http {
    access_log off; keepalive_requests 100000;
    client_body_temp_path temp; proxy_temp_path temp; fastcgi_temp_path temp;
    uwsgi_temp_path temp; scgi_temp_path temp;
    server {
        listen 127.0.0.1:$PORT;
        location /admin/ { return 200 protected; }
        location = /login { return 200 protected; }
        location ~ ^/users/[^/]+/delete$ { return 200 protected; }
        location ~ \.php$ { return 200 protected; }
        location ^~ /free/ { return 200 free; }
        location / { return 200 other; }
    }
}
"""
CADDY = """{
    admin off
    auto_https off
}
http://:$PORT {
    bind 127.0.0.1
    @protected path /admin/* /login /users/*/delete *.php
    route {
        respond /free/* free
        respond @protected protected
        respond other
    }
}
"""
KNOWN = [
    *("/x%5Cy/../admin/s", "/%61dmin/..;/../s", "/%61dmin/..\\x", "/%61dmin/../x"),
    *("/users/;/%64elete", "/users/a\\b/%64elete", "/users/a#/%64elete", "/a;.%70hp"),
    *("/login%0A", "/login.", "/login%20", "/x#/../admin/s", "/free/a%5Cb/../../x"),
    *("/free/a#/../../x", "/free/..;/../../free;/x"),
]


def flask_app(stack):
    app = flask.Flask(__name__)
    for rule in "/admin/<path:rest>", "/login", "/users/<rest>/delete", "/<path:rest>.php":
        app.add_url_rule(rule, rule, lambda rest="": "protected")
    app.add_url_rule("/free/<path:rest>", "free", lambda rest: "free")
    app.add_url_rule("/x", "other", lambda: "other")
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = make_server("127.0.0.1", 0, app, threaded=True)
    in_thread(stack, lambda: server.serve_forever(0.02), server.shutdown)
    return server.port


def fastapi_app(stack):
    app = fastapi.FastAPI()

    def serve(text, *rules):
        async def answer():
            return fastapi.Response(text)

        for rule in rules:
            app.get(rule)(answer)

    serve("free", "/free/{rest:path}")
    serve("protected", "/admin/{rest:path}", "/login", "/users/{id}/delete", "/{rest:path}.php")
    serve("other", "/{rest:path}")
    listener = socket.create_server(("127.0.0.1", 0))
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    server = uvicorn.Server(uvicorn.Config(app, log_level="critical", loop="asyncio", ws="none"))
    in_thread(stack, lambda: server.run([listener]), lambda: setattr(server, "should_exit", True))
    return listener.getsockname()[1]


def in_thread(stack, serve, stop):
    thread = threading.Thread(target=serve)
    thread.start()
    stack.callback(thread.join)
    stack.callback(stop)


async def program(stack, folder, settings, name, *arguments):
    port = free_port()
    (folder / f"{name}.conf").write_text(settings.replace("$PORT", str(port)))
    homes = dict.fromkeys(("XDG_CONFIG_HOME", "XDG_DATA_HOME"), str(folder))
    command = [shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin"), *arguments]
    process = subprocess.Popen(command, cwd=folder, env=os.environ | homes)
    stack.callback(process.wait)
    stack.callback(process.kill)

    def listens():
        assert process.poll() is None
        with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)):
            return True

    await until(listens)
    return port


@pytest.fixture
async def ports(tmp_path):
    nginx = "nginx", "-p", tmp_path, "-c", "nginx.conf", "-e", "stderr"
    caddy = "caddy", "run", "--config", "caddy.conf", "--adapter", "caddyfile"
    with contextlib.ExitStack() as stack:
        yield {
            "nginx": await program(stack, tmp_path, NGINX, *nginx),
            "caddy": await program(stack, tmp_path, CADDY, *caddy),
            "flask": flask_app(stack),
            "fastapi": fastapi_app(stack),
        }


def generated_paths(count):
    rng = random.Random(1)
    starts = ["/admin/s", "/login", "/users/7/delete", "/a/b.php", "/free/s", "/free/s"]
    dots = ["..", "..", "..", ".", "%2e%2e", ".%2E", "..;", "..%3B", "..#", "..%20"]
    names = ["x", "free", "admin", "", ";", "x;y", "x%5Cy", "x\\y", "x%2Fy", "x#y", "x%23y", "%25"]
    slashes = ["/"] * 20 + ["//", "\\", "%2F", "%5c", ";/", "#/"]
    ends = [""] * 12 + ["/", ".", "%20", "%0a", "%00", ";x", "#x", "%3Fx", "/.", "/..", "?/.."]

    def respelt(segment):
        at = rng.randrange(len(segment))
        escaped = f"{segment[:at]}%{ord(segment[at]):02x}{segment[at + 1 :]}"
        # Patterns ignore letter case, so /FREE is exempt by the file's own word.
        capitals = segment if segment == "free" else segment.upper()
        return rng.choice([segment, segment, escaped, escaped, capitals])

    for _ in range(count):
        segments = [respelt(each) for each in rng.choice(starts).split("/")[1:]]
        if rng.random() < 0.2:
            segments[rng.randrange(len(segments))] = rng.choice(names)
        for _ in range(rng.randrange(3)):
            at, name, up = rng.randrange(len(segments) + 1), rng.choice(names), rng.choice(dots)
            segments[at:at] = rng.choice([[name, up], [name, up], [up, name], [up], [name]])
        rest = "".join(rng.choice(slashes) + segment for segment in segments[1:])
        yield f"/{segments[0]}{rest}{rng.choice(ends)}"


async def answers(port, requests):
    """Each is a target and its headers. They share a connection for as long as it stays open."""
    found, wire = [], None
    for target, headers in requests:
        wire = wire or await Wire.to(port)
        found.append(await wire.request(target, headers=headers))
        if found[-1].headers.get("Connection", "").lower() == "close":
            wire = wire.close()
    if wire:
        wire.close()
    return found


async def test_whatever_a_server_takes_a_path_for_its_rule_applies(start_gateway, ports):
    decide_port = free_port()
    routes = "".join(map(ROUTES.format, SERVERS))
    upstreams = "".join(f'{name}.url = "http://127.0.0.1:{ports[name]}"\n' for name in SERVERS)
    settings = SETTINGS.replace("$ROUTES", routes).replace("$DECIDE", str(decide_port))
    gateway = await start_gateway(f"{settings}{upstreams}# The upstreams.\n")
    for rule in "limit", "unless", "exempt":
        assert await gateway.statuses(2, "/login", headers={"Host": f"{rule}.nginx"}) == [200, 429]
    paths = list(dict.fromkeys([*KNOWN, *generated_paths(400)]))

    async def check(server):
        served = await answers(gateway.port, [(p, {"Host": f"open.{server}"}) for p in paths])
        bodies = dict(zip(paths, (each.body for each in served), strict=True))
        protected = [path for path in paths if bodies[path] == b"protected"]
        not_free = [path for path in paths if bodies[path] in (b"protected", b"other")]
        assert len(protected) > 30 and list(bodies.values()).count(b"free") > 15, server
        escaped = []
        for rule, status in RULES.items():
            tried = not_free if rule in ("unless", "exempt") else protected
            host = f"{rule}.{server}"
            asked = {"X-Forwarded-Method": "GET", "X-Forwarded-Host": host}
            for port, requests in [
                (gateway.port, [(path, {"Host": host}) for path in tried]),
                (decide_port, [("/", asked | {"X-Forwarded-Uri": path}) for path in tried]),
            ]:
                for path, answer in zip(tried, await answers(port, requests), strict=True):
                    if answer.status not in (status, 400):
                        escaped.append((host, path))
        return escaped

    escaped = await asyncio.gather(*map(check, SERVERS))
    assert not any(escaped), str(escaped)
    for target in "/a/../x", "/a\\b;c/d%20e%2Ff/", "/free/a%2Fb;c":
        for rule in "key", "deny", "limit":
            assert await gateway.statuses(1, target, headers={"Host": f"{rule}.nginx"}) == [200]
    for rule in "unless", "exempt":
        assert await gateway.statuses(1, "/free/a%20b;c", headers={"Host": f"{rule}.nginx"}) == [
            200
        ]
