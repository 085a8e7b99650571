"""One line for each request. The query is left out: it may hold a key."""

import time
from json.encoder import encode_basestring_ascii as quoted

from gateway.telemetry import logs
from gateway.telemetry.record import Record
from gateway.telemetry.stats import CLIENT_LEFT
from policies.cache import BoundedCache

_SECONDS = BoundedCache[int, str](
    64, lambda second: time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(second))
)
_LONGEST_HOST = 260
_LONGEST_PATH = 2048
_LONGEST_USER_AGENT = 512


def write(record: Record, status: int, error: str, seconds: float) -> None:
    """Stamped with when the request arrived, which is when the limits saw it."""
    second, millisecond = divmod(int((time.time() - seconds) * 1000), 1000)
    request, client = record.request, record.client
    # Formatted by hand: structlog's chain would cost a fifth of the throughput.
    line = (
        f'{{"event": "request", "level": "info",'
        f' "timestamp": "{_SECONDS[second]}.{millisecond:03}Z",'
        f' "ip": "{record.address.text}", "method": "{request.method}",'
        f' "host": "{request.host[:_LONGEST_HOST]}",'
        f' "path": {quoted(request.path[:_LONGEST_PATH])},'
        f' "status": {status or CLIENT_LEFT}, "ms": {seconds * 1000:.1f}'
    )
    if record.request_id:
        line += f', "request_id": {quoted(record.request_id)}'
    if user_agent := request.headers.get("User-Agent"):
        line += f', "user_agent": {quoted(user_agent[:_LONGEST_USER_AGENT])}'
    if client:
        line += f', "client": {quoted(client.name)}, "tier": {quoted(client.tier)}'
    if record.costs_settled:
        costs = ", ".join(f'"{limit}": {units}' for limit, units in record.costs_settled)
        line += f', "costs": {{{costs}}}'
    if record.refused_by:
        line += f', "limit": "{record.refused_by.limit}"'
    if error:
        line += f', "error": "{error}"'
    logs.write_json(line + "}")
