"""What stands behind a proxy, on the cores of the load: the origin and Redis."""

from pathlib import Path

from bench import nginx
from bench.rig import LOOPBACK, Rig, Server, free_port

EVENTS_A_STREAM = 200
EMBEDDINGS_MIB = 8

_LUA = Path(__file__).with_name("origin.lua")
# With the five that nginx sends by itself, eleven.
_API_FIELDS = """
    add_header Cache-Control "private, max-age=0, must-revalidate";
    add_header ETag '"9c41e2a8d7b60f37f3c9a521b6e4d08"';
    add_header Vary "Accept-Encoding, Origin";
    add_header X-Request-Id 7f3c9a52-1b6e-4d08-9c41-5e2a8d7b60f3;
    add_header Strict-Transport-Security "max-age=31536000; includeSubDomains";
    add_header X-Content-Type-Options nosniff;
"""


def origin(rig: Rig) -> Server:
    """Answers 1 KiB, but for the paths named here. It logs only the paths of `Arrivals`."""
    port, page = free_port(), "x" * 1024
    return nginx.start(
        rig,
        port,
        f"""
        init_by_lua_block {{ origin = dofile("{_LUA}") }}
        lua_socket_buffer_size 256k;
        log_format arrival $msec;
        server {{
            listen {LOOPBACK}:{port} backlog=4096;
            location / {{ return 200 {page}; }}
            location /api/v2/ {{ {_API_FIELDS} default_type application/json; return 200 {page}; }}
            location /api/long-head/ {{ {_API_FIELDS * 18} return 200 {page}; }}
            location /api/timed/ {{ access_log {_log(rig, port)} arrival; return 200 {page}; }}
            location /api/files/ {{ sendfile on; alias {rig.folder}/; }}
            location /api/upload/ {{ content_by_lua_block {{ origin.read_all("{page}") }} }}
            location /api/events/ {{ content_by_lua_block {{ origin.stream({EVENTS_A_STREAM}) }} }}
            location /api/embed/ {{ content_by_lua_block {{ origin.embed({EMBEDDINGS_MIB}) }} }}
            location /lookup {{ content_by_lua_block {{ origin.look_up() }} }}
        }}
        """,
    )


def _log(rig: Rig, port: int) -> Path:
    return rig.folder / f"arrivals-{port}.log"


class Arrivals:
    """When requests for /api/timed/ reached the origin, in milliseconds since the epoch."""

    def __init__(self, rig: Rig, origin: Server) -> None:
        self._log = rig.enter_context(_log(rig, origin.port).open())

    def take(self) -> list[int]:
        """Those since the last call."""
        lines = self._log.readlines()
        # One that nginx was still writing comes in two parts, neither of which is a time.
        return [
            int(line.replace(".", "")) for line in lines if len(line) == len("1234567890.123\n")
        ]


def redis(rig: Rig, port: int | None = None, saves: bool = False) -> Server:
    """One that `saves` does so as it stops, for the next one on its port."""
    port = port or free_port()
    command = ("redis-server", "--bind", LOOPBACK, "--port", port)
    command += ("--save", "86400 1" if saves else "", "--dbfilename", f"{port}.rdb")
    return rig.serve(port, *command, "--tcp-backlog", 4096, greeting=b"PING\r\n")
