"""The head that goes back to the client."""

import re
from collections.abc import Iterable

from gateway.downstream.connection import ClientConnection
from gateway.http.fields import CHUNKED, UPGRADE, date_field
from gateway.http.request import RequestInfo
from gateway.upstream.response_head import ResponseHead

_OLD_FIELDS = (b"ratelimit-limit", b"ratelimit-remaining", b"ratelimit-reset")
# Drafts before 8 had other shapes, and one such member would spoil the whole list.
_LIST_MEMBER = re.compile(rb'"|[A-Za-z][\w.-]*(;|,|$)')


def response_head(
    client: ClientConnection, request: RequestInfo, head: ResponseHead, fields: bytes
) -> tuple[bytes, bool]:
    """The head with our `fields`, and whether the body that follows must be sent in chunks."""
    if head.ratelimit:
        fields = _merge_limits(fields, head.ratelimit)
    if b"\nDate:" not in head.lines and head.get("Date") is None:
        fields += date_field()
    chunked, delimited = False, True
    if head.length is None and head.status not in (204, 304) and request.method != "HEAD":
        chunked = delimited = request.http11
        fields += CHUNKED if chunked else b""
    return b"HTTP/1.1%b%b%b\r\n" % (head.lines, fields, client.begin_response(delimited)), chunked


def interim_head(head: ResponseHead, fields: bytes = b"") -> bytes:
    """For a 1xx, the 101 that opens a tunnel included."""
    fields = _merge_limits(fields, head.ratelimit) + (UPGRADE if head.status == 101 else b"")
    return b"HTTP/1.1%b%b\r\n" % (head.lines, fields)


def _merge_limits(our_fields: bytes, theirs: list[tuple[bytes, bytes]]) -> bytes:
    """The tighter side's three fields stand. In the lists, the upstream's members follow ours."""
    ours = [tuple(line.split(b": ", 1)) for line in our_fields.splitlines()]
    merged: list[tuple[bytes, ...]] = [*ours, *theirs]
    if our_fields.startswith(b"RateLimit-Limit"):
        their_three = [field for field in theirs if field[0].lower() in _OLD_FIELDS]
        merged = [*(their_three if _tightness(their_three) < _tightness(ours) else ours[:3])]
        for name, value in ours[3:]:
            members = [v for n, v in theirs if n.lower() == name.lower() and _LIST_MEMBER.match(v)]
            merged.append((name, b", ".join([value, *members])))
    return b"".join(b": ".join(field) + b"\r\n" for field in merged)


def _tightness(fields: Iterable[tuple[bytes, ...]]) -> tuple[float, float]:
    """Lower is tighter: fewer left, then longer until there are more."""
    numbers = {n.lower(): int(v) for n, v in fields if v.isdigit() and len(v) < 19}
    return numbers.get(b"ratelimit-remaining", float("inf")), -numbers.get(b"ratelimit-reset", 0)
