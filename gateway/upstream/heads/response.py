"""The head that goes back to the client."""

import re
from collections.abc import Iterable

from aiohttp.http import RawResponseMessage

from gateway.memo import Memo
from gateway.server.answers import date_field
from gateway.server.request import Request
from gateway.upstream.heads.hop import HOP_BY_HOP, UPGRADE, encode, without_named

_PLAIN, _DROPPED, _DATE, _LENGTH, _LIMIT, _MISSHAPEN = range(6)
_OLD_FIELDS = (b"ratelimit-limit", b"ratelimit-remaining", b"ratelimit-reset")
_LIST_FIELDS = (b"ratelimit", b"ratelimit-policy")
# Drafts before 8 had other shapes, and one such member would spoil the whole list.
_LIST_MEMBER = re.compile(rb'"|[A-Za-z][\w.-]*(;|,|$)')


def _kind(name: bytes) -> int:
    name = name.lower()
    if name != name.strip():
        return _MISSHAPEN
    if name in HOP_BY_HOP:
        return _DROPPED
    if name in _OLD_FIELDS or name in _LIST_FIELDS:
        return _LIMIT
    return {b"date": _DATE, b"content-length": _LENGTH}.get(name, _PLAIN)


_KINDS = Memo(_kind)
_STATUS_LINES = Memo[tuple[int, str], bytes](lambda s: encode(f"HTTP/1.1 {s[0]} {s[1][:200]}"), 256)


def response_head(
    request: Request, message: RawResponseMessage, our_fields: bytes
) -> tuple[bytes, bool]:
    """The head, and whether the body that follows it must be sent in chunks."""
    status = message.code
    lines = [_STATUS_LINES[status, message.reason]]
    dated = sized = False
    theirs = []
    for field in without_named(message):
        kind = _KINDS[field[0]]
        if kind:
            if kind == _MISSHAPEN:  # RFC 9112 section 5.1: a proxy removes the space
                field = field[0].strip(), field[1]
                kind = _KINDS[field[0]]
            if kind == _DATE:
                dated = True
            elif kind == _LENGTH:
                sized = True
                if status == 204:
                    continue
            elif kind == _DROPPED:
                continue
            elif kind == _LIMIT:
                theirs.append(field)
                continue
        lines.append(b": ".join(field))
    if theirs:
        our_fields = _merge_limits(our_fields, theirs)
    if not dated:
        our_fields += date_field()
    chunked = False
    if status < 200:
        our_fields += UPGRADE if status == 101 else b""
    elif sized or status in (204, 304) or request.method == "HEAD":
        our_fields += request.begin_response(status)
    else:
        chunked = request.http11
        our_fields += request.begin_response(status, delimited=chunked)
        our_fields += b"Transfer-Encoding: chunked\r\n" if chunked else b""
    lines.append(our_fields + b"\r\n")
    return b"\r\n".join(lines), chunked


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
