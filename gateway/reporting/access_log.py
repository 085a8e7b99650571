"""One line for each request. The query is left out: it may hold a key."""

import time
from json.encoder import encode_basestring_ascii as quoted

from gateway.memo import Memo
from gateway.reporting import logs
from gateway.server.request import Request

_SECONDS = Memo[int, str](
    lambda second: time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(second)), 64
)
_LONGEST_PATH = 2048


def write(request: Request, seconds: float) -> None:
    """Stamped with when the request arrived, which is when the limits saw it."""
    second, millisecond = divmod(int((time.time() - seconds) * 1000), 1000)
    client = request.client
    # Formatted by hand: structlog's chain would cost a fifth of the throughput.
    line = (
        f'{{"event": "request", "level": "info",'
        f' "timestamp": "{_SECONDS[second]}.{millisecond:03}Z",'
        f' "ip": "{request.address.text}", "method": "{request.method}",'
        f' "host": "{request.host}", "path": {quoted(request.path[:_LONGEST_PATH])},'
        f' "status": {request.status or 499}, "ms": {seconds * 1000:.1f}'
    )
    if client:
        line += f', "client": {quoted(client.name)}, "tier": {quoted(client.tier)}'
    if request.outcome:
        line += f', "{"limit" if request.status == 429 else "error"}": "{request.outcome}"'
    logs.write_json(line + "}")
