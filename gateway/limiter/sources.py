"""What a limit counts by: one extractor for each kind of `per`."""

from collections.abc import Sequence
from itertools import product
from typing import Protocol

from multidict import istr

from gateway.addresses import parse_address
from gateway.config.values import Source
from gateway.http.fields import host_name
from gateway.identity.caller import Caller, Client
from gateway.subjects import GLOBAL, HASHED, client_subject, looks_secret, value_subject

_HOST_HEADERS = ("host", "x-forwarded-host")


class Extractor(Protocol):
    def subject(self, caller: Caller) -> str:
        """Whose bucket this request is charged to."""

    def named(self, who: str, client: Client | None) -> list[str]:
        """Every subject that `top` would show as `who`: a value can look like an address."""


def address_subjects(who: str) -> list[str]:
    address = parse_address(who.removesuffix("/64"))
    return [address.subject] if address else []


class _Address:
    def subject(self, caller: Caller) -> str:
        return caller.address.subject

    def named(self, who: str, client: Client | None) -> list[str]:
        return address_subjects(who)


class _Client:
    def subject(self, caller: Caller) -> str:
        return (caller.client or caller.address).subject

    def named(self, who: str, client: Client | None) -> list[str]:
        if client and who == client.name:
            return [client.subject]
        return [*address_subjects(who), client_subject(who)]


class _Global:
    def subject(self, caller: Caller) -> str:
        return GLOBAL

    def named(self, who: str, client: Client | None) -> list[str]:
        return [GLOBAL] if who == GLOBAL else []


class _Header:
    def __init__(self, name: str, holds_key: bool) -> None:
        self._name = istr(name)
        self._secret = holds_key or looks_secret(name)
        # Every spelling of a host is one subject, as it is one site to the origin.
        self._normalise = host_name if name in _HOST_HEADERS else str

    def subject(self, caller: Caller) -> str:
        request = caller.request  # whose target, in absolute form, overrides the Host header
        value = request.host if self._name == "host" else request.headers.get(self._name)
        if not value:
            return caller.address.subject
        return value_subject(self._normalise(value), self._secret)

    def named(self, who: str, client: Client | None) -> list[str]:
        # A secret is named only by its hash, since a `who` that has usage is logged.
        if self._secret and not who.startswith(HASHED):
            return address_subjects(who)
        return [*address_subjects(who), value_subject(self._normalise(who))]


class _Compound:
    def __init__(self, parts: list[Extractor]) -> None:
        self._parts = parts

    def subject(self, caller: Caller) -> str:
        return "|".join([part.subject(caller) for part in self._parts])

    def named(self, who: str, client: Client | None) -> list[str]:
        texts = who.split("|")
        if len(texts) != len(self._parts):
            return []
        choices = (part.named(text, client) for part, text in zip(self._parts, texts, strict=True))
        return ["|".join(each) for each in product(*choices)]


_PLAIN: dict[str, Extractor] = {"ip": _Address(), "client": _Client(), "global": _Global()}


def extractor(per: Sequence[Source], key_places: Sequence[Source]) -> Extractor:
    parts = [_PLAIN.get(each.kind) or _Header(each.name, each in key_places) for each in per]
    return parts[0] if len(parts) == 1 else _Compound(parts)
