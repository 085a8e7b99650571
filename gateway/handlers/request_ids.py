"""Gives each request an id: the client's own if that is fit to log, or else a new one."""

import re
from random import getrandbits

from gateway.http.fields import without_fields
from gateway.http.request import RequestInfo

_FIT = re.compile(r"[\w.:;=+/@|-]{1,200}", re.ASCII)


class RequestIds:
    def __init__(self, header: str) -> None:
        self._header = header
        self._line = header.replace("%", "%%").encode() + b": %b\r\n"

    def of(self, request: RequestInfo) -> str:
        given = request.headers.get(self._header)
        return given if given and _FIT.fullmatch(given) else getrandbits(128).to_bytes(16).hex()

    def field(self, request_id: str) -> bytes:
        return self._line % request_id.encode()

    def added_to(self, head: bytes, request: RequestInfo, request_id: str) -> bytes:
        if self._header in request.headers:
            head = without_fields(head, {self._header.lower().encode()})
        return head[:-2] + self._line % request_id.encode() + b"\r\n"
