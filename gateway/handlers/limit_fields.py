"""Joins our rate limit fields with those that the upstream sent."""

import re
from collections.abc import Sequence
from math import inf

from gateway.http.fields import without_fields
from gateway.upstream.response_head import ResponseHead

Field = tuple[bytes, ...]  # the name and the value

_THREE = (b"ratelimit-limit", b"ratelimit-remaining", b"ratelimit-reset")
_PREFIXED = tuple(b"x-" + name for name in _THREE)
_LISTS = (b"ratelimit", b"ratelimit-policy")
_THEIR_PREFIXED = re.compile(rb"\n(x-ratelimit-(?:limit|remaining|reset)):[ \t]*([^\r]*)", re.I)
# Drafts before 8 had other shapes, and one such member would spoil the whole list.
_LIST_MEMBER = re.compile(rb'"|[A-Za-z][\w.-]*(;|,|$)')


def merge_limits(our_fields: bytes, head: ResponseHead) -> bytes:
    """Of each set of three fields, the tighter side's stands. In the lists, theirs follow ours.

    What the result replaces is taken out of `head`.
    """
    theirs: list[Field] = [*head.ratelimit]
    if b"X-RateLimit-Limit:" in our_fields and (prefixed := _THEIR_PREFIXED.findall(head.lines)):
        head.lines = without_fields(head.lines, set(_PREFIXED))
        theirs += prefixed
    if not theirs:
        return our_fields
    ours: list[Field] = [tuple(line.split(b": ", 1)) for line in our_fields.splitlines()]
    merged = []
    for names in (_THREE, _PREFIXED):
        sides = filter(None, (_named(ours, names), _named(theirs, names)))
        merged += min(sides, key=_tightness, default=[])
    for name in _LISTS:
        own, members = _named(ours, [name]), _named(theirs, [name])
        if own:
            values = [own[0][1], *(value for _, value in members if _LIST_MEMBER.match(value))]
            members = [(own[0][0], b", ".join(values))]
        merged += members
    merged += (field for field in ours if field[0].lower() not in (*_THREE, *_PREFIXED, *_LISTS))
    return b"".join(b": ".join(field) + b"\r\n" for field in merged)


def _named(fields: list[Field], names: Sequence[bytes]) -> list[Field]:
    return [field for field in fields if field[0].lower() in names]


def _tightness(three: list[Field]) -> tuple[float, float]:
    """Lower is tighter: fewer left, then longer until there are more."""
    numbers = {
        name.lower().rpartition(b"-")[2]: int(value)
        for name, value in three
        if value.isdigit() and len(value) < 19
    }
    return numbers.get(b"remaining", inf), -numbers.get(b"reset", 0)
