"""How the file names a source: where a key, a limit's subject or a cost is found."""

import re
from collections.abc import Callable
from typing import Annotated, NamedTuple

from pydantic import AfterValidator, ValidationInfo

from gateway.config.values import TOKEN, from_text, suggest
from gateway.config.visitors import needs_visitors


class Source(NamedTuple):
    """Where a key, a limit's subject or a cost is found, as in "ip" or "header:NAME"."""

    kind: str
    name: str = ""

    def __str__(self) -> str:
        separator = "/" if self.kind == "ip" else ":"
        return f"{self.kind}{separator}{self.name}" if self.name else self.kind


IP, CLIENT, KEY, GLOBAL, BEARER, LLM, MODEL, VISITOR = map(
    Source, ("ip", "client", "key", "global", "bearer", "llm", "model", "visitor")
)
BODY_KINDS = ("form", "json", "model")
DAY = Source("day")  # only a breakdown has it

_POINTER = re.compile(r"(/([^/~]|~[01])*)+")  # RFC 6901
_NAMES = {"header": TOKEN, "cookie": TOKEN, "path": re.compile(r"\w+"), "json": _POINTER}
_ANY_NAME = re.compile(r"\S+")
_POINTER_FIX = 'a JSON pointer begins with "/", as in "/model" or "/user/id"'


def _source(bare: list[str], named: list[str]) -> Callable[[str], Source]:
    choices = [*bare, *(f"{kind}:{'POINTER' if kind == 'json' else 'NAME'}" for kind in named)]

    def parse(text: str) -> Source:
        kind, _, name = (part.strip() for part in text.partition(":"))
        kind = kind.lower()
        if kind in bare and not name:
            return Source(kind)
        if kind in named and _NAMES.get(kind, _ANY_NAME).fullmatch(name):
            return Source(kind, name.lower() if kind == "header" else name)
        if kind == "json" and kind in named:
            raise ValueError(_POINTER_FIX)
        raise ValueError(f"{suggest(kind, choices)}the choices are {', '.join(choices)}")

    return parse


_key_place = _source(["bearer"], ["header", "query", "cookie"])
_subject = _source(
    ["ip", "client", "key", "global", "host", "asn", "country", "model", "visitor"],
    ["header", "claim", "path", "query", "cookie", "form", "json"],
)


def _per(text: str) -> Source:
    if not text.lower().startswith("ip/"):
        return _subject(text)
    if not (text[3:].isdecimal() and 8 <= int(text[3:]) <= 32):
        raise ValueError('write from "ip/8" to "ip/32"; IPv6 takes twice the bits by itself')
    return Source("ip", str(int(text[3:])))


def _available(source: Source, info: ValidationInfo) -> Source:
    return needs_visitors(source, info) if source == VISITOR else source


def _part(text: str) -> Source:
    if text.strip().lower() == DAY.kind:
        return DAY
    try:
        return _per(text)
    except ValueError as error:
        raise ValueError(str(error).replace("the choices are ", "the choices are day, ")) from None


def _cost_source(text: str) -> Source:
    kind, _, name = text.partition(":")
    if text.lower() == LLM.kind:
        return LLM
    if kind == "json" and name.startswith("/"):
        return Source(kind, name)
    if kind == "header" and TOKEN.fullmatch(name.strip()):
        return Source(kind, name.strip())
    raise ValueError(
        'write "llm", "header:NAME", or a JSON pointer such as "json:/usage/total_tokens"'
    )


def _pointer(text: str) -> str:
    if not _POINTER.fullmatch(text):
        raise ValueError(_POINTER_FIX)
    return text


KeyPlace = Annotated[Source, from_text(_key_place, "header:X-API-Key")]
Per = Annotated[Source, from_text(_per, "ip"), AfterValidator(_available)]
Part = Annotated[Source, from_text(_part, "day"), AfterValidator(_available)]
CostSource = Annotated[Source, from_text(_cost_source, "header:X-Cost")]
Pointer = Annotated[str, AfterValidator(_pointer)]
