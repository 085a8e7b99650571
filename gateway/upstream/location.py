"""Turns a redirect into the upstream's paths into one that works through the gateway."""

import re

from gateway.config.endpoints import Endpoint
from gateway.http.fields import encode, host_name
from gateway.http.request import RequestInfo
from gateway.upstream.request_head import RequestHeads, public_prefix
from gateway.upstream.response_head import ResponseHead

_LOCATION = re.compile(rb"(?i)(\nlocation:[ \t]*+)([^\r]*+)")
_URL = re.compile(r"(?i)((?:https?:)?//([^/?#]*+))?(.*)", re.DOTALL)


def rewrite_location(
    head: ResponseHead, request: RequestInfo, heads: RequestHeads, server: Endpoint, prefix: str
) -> None:
    """Takes the server's base path off the Location, and puts the route's `prefix` on."""
    if not (server.base_path or prefix):
        return

    def rewritten(field: re.Match[bytes]) -> bytes:
        url = _URL.match(field[2].decode(errors="surrogateescape"))
        assert url
        origin, host, path = url.groups("")
        if not origin:
            if not path.startswith("/"):  # the client resolves it against its own path
                return field[0]
        elif not _is_public(host, request):
            if host.lower() not in heads.own_hosts(server):
                return field[0]
            origin = ""  # the client cannot reach that, or must not go round the limits
        if not _is_under(path, server.base_path):
            return field[0]
        path = path[len(server.base_path) :]
        if not (_is_under(path, prefix) or _is_under(path, public_prefix(request, prefix))):
            path = prefix + path
        # With one slash only: "//name" would be another site.
        return field[1] + encode(origin + "/" + path.lstrip("/\\\t"))

    head.lines = _LOCATION.sub(rewritten, head.lines)


def _is_public(host: str, request: RequestInfo) -> bool:
    """Whether it is where the client sent its request. Another port is another service."""
    forwarded = request.headers.get("X-Forwarded-Host", "") if request.trusted else ""
    return _plain(host) in (_plain(request.host), _plain(forwarded))


def _plain(host: str) -> str:
    return host_name(host) if host.endswith((":80", ":443")) else host.lower()


def _is_under(path: str, prefix: str) -> bool:
    return path.startswith(prefix) and path[len(prefix) : len(prefix) + 1] in ("", "/", "?", "#")
