"""One request on a client's connection: all that the pipeline sees of aiohttp's server."""

import asyncio
import re
from collections.abc import Callable
from typing import TYPE_CHECKING

from aiohttp import HttpVersion11, StreamReader
from aiohttp.hdrs import EXPECT, HOST
from aiohttp.http import RawRequestMessage, RawResponseMessage
from aiohttp.streams import EMPTY_PAYLOAD

from gateway.engine.visit import Objection, Visit
from gateway.memo import Memo

if TYPE_CHECKING:
    from gateway.server.connection import ClientConnection

# An unwanted body up to this size is read and dropped, which saves the client a new connection.
_WORTH_DISCARDING = 64 * 1024

_HOST = re.compile(r"(\[[0-9A-Fa-f:.]+\]|[\w.~%!$&'()*+;=-]*)(:[0-9]{0,5})?", re.ASCII)
_HOST_IS_VALID = Memo[str, bool](lambda host: bool(_HOST.fullmatch(host)))
_ABSOLUTE = re.compile(r"https?://([^/?#]*)/?(.*)", re.IGNORECASE | re.DOTALL)


class Failure(Exception):
    """The request cannot go on. If no response has begun, this is the one to give."""

    def __init__(self, objection: Objection) -> None:
        self.objection = objection


def bad_request(message: str, status: int = 400) -> Failure:
    return Failure(Objection(status, "bad_request", message))


def has_unknown_coding(message: RawRequestMessage | RawResponseMessage) -> bool:
    """The parser undoes only chunking, so any other coding would be relayed unlabelled."""
    codings = ",".join(message.headers.getall("Transfer-Encoding", ())).lower()
    return codings != ("chunked" if message.chunked else "")


class Request(Visit):
    __slots__ = (
        *("connection", "message", "body", "http11", "target", "invited", "keep_alive"),
        *("status", "outcome", "sent", "gone", "on_leave", "give_up", "upload"),
    )

    def __init__(
        self, connection: "ClientConnection", message: RawRequestMessage, body: StreamReader
    ) -> None:
        """Raises Failure for what aiohttp's parser lets through and RFC 9112 does not."""
        self.connection = connection
        self.message = message
        self.body = body
        self.http11 = message.version == HttpVersion11
        headers = message.headers
        target, host = message.path, headers.get(HOST, "")
        if message.upgrade and message.method == "CONNECT":
            raise bad_request("this is not a forward proxy")
        if target[0] != "/" and target != "*":
            absolute = _ABSOLUTE.fullmatch(target)
            if not absolute:
                raise bad_request("the target is neither a path nor an http URL")
            host, target = absolute[1], "/" + absolute[2]
        if not _HOST_IS_VALID[host]:
            raise bad_request("the Host header is not a host")
        if not self.http11 and message.version != (1, 0):
            raise bad_request("speak HTTP/1.1", 505)
        if message.chunked:
            if not self.http11:
                raise bad_request("HTTP/1.0 has no Transfer-Encoding")
            if has_unknown_coding(message):
                raise bad_request("the only Transfer-Encoding understood is chunked", 501)
        self.target = target
        self.status = 0  # of the response, once that has begun
        self.outcome = ""  # the limit that refused it, or the gateway's own error
        self.sent = False  # whether any byte went to an upstream
        self.gone = False  # whether the client has left
        self.on_leave: Callable[[], object] | None = None
        self.give_up: asyncio.TimerHandle | None = None  # ends work that has outlived the client
        self.upload: asyncio.Task[None] | None = None
        self.keep_alive = False
        self.invited = False  # whether the client was told to send its body
        Visit.__init__(self, message.method, target, host, headers, connection.peer)

    @property
    def awaits_invitation(self) -> bool:
        expects = self.http11 and self.headers.get(EXPECT, "").lower() == "100-continue"
        return expects and not self.invited

    def invite_body(self) -> None:
        if self.awaits_invitation:
            self.invited = True
            self.connection.write(b"HTTP/1.1 100 Continue\r\n\r\n")

    def begin_response(self, status: int, delimited: bool = True) -> bytes:
        """Decides whether the connection outlives the response, and returns the field to say so."""
        self.status = status
        message = self.message
        if (
            not delimited
            or message.should_close
            or self.connection.closing
            or (self.body is not EMPTY_PAYLOAD and not self._body_can_be_finished())
        ):
            return b"Connection: close\r\n"
        self.keep_alive = True
        return b"" if self.http11 else b"Connection: keep-alive\r\n"

    def _body_can_be_finished(self) -> bool:
        if self.body.is_eof():
            return True
        if self.message.chunked or self.awaits_invitation or self.body.exception():
            return False
        declared = self.headers.get("Content-Length", "").lstrip("0") or "0"
        return int(declared) - self.body.total_bytes <= _WORTH_DISCARDING
