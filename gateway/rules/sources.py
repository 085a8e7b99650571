"""Builds the extractor for a `per`, from those of who is calling and those in values.py."""

from collections.abc import Sequence
from itertools import product

from gateway.addresses import network_subject, parse_address
from gateway.config.geo import FIELDS, NO_GEO, Geo, asn_name
from gateway.config.sources import Source
from gateway.http.batch import Item
from gateway.http.errors import HttpError
from gateway.identity.caller import Caller, Client
from gateway.identity.geo import GeoField
from gateway.rules.extractor import Extractor, SeveralSubjects, address_subjects, all_subjects
from gateway.rules.values import value_extractor
from gateway.subjects import (
    GLOBAL,
    client_subject,
    key_subject,
    value_subject,
)


def parts_named(extractor: Extractor, who: str) -> list[str]:
    """How `who` could appear within a compound subject."""
    parts = extractor.parts if isinstance(extractor, _Compound) else []
    return [subject for part in parts for subject in part.named(who, None)]


class OfItem(Extractor):
    """Takes a batch for one of its items."""

    def __init__(self, inner: Extractor, item: Item) -> None:
        self._inner = inner
        self._item = item

    def subject(self, caller: Caller) -> str:
        return self._inner.by_item(caller, [self._item])[0][0]

    def named(self, who: str, client: Client | None) -> list[str]:
        return self._inner.named(who, client)


class _Address(Extractor):
    def subject(self, caller: Caller) -> str:
        return caller.address.subject

    def named(self, who: str, client: Client | None) -> list[str]:
        return address_subjects(who)


class _Network(Extractor):
    def __init__(self, bits: int) -> None:
        self._bits = bits

    def subject(self, caller: Caller) -> str:
        return network_subject(caller.address, self._bits)

    def named(self, who: str, client: Client | None) -> list[str]:
        address = parse_address(who.partition("/")[0])
        return [network_subject(address, self._bits)] if address else []


class _Place(Extractor):
    """An autonomous system or a country. An address that no database knows counts by itself."""

    def __init__(self, field: GeoField) -> None:
        self._field = field

    def subject(self, caller: Caller) -> str:
        place = self._field.of[caller.address.text]
        return "=" + place if place else caller.address.subject

    def named(self, who: str, client: Client | None) -> list[str]:
        return address_subjects(who) or [value_subject(asn_name(who) or who.upper())]


class _Client(Extractor):
    def subject(self, caller: Caller) -> str:
        return (caller.client or caller.address).subject

    def named(self, who: str, client: Client | None) -> list[str]:
        if client and who == client.name:
            return [client.subject]
        return [*address_subjects(who), client_subject(who)]


class _Key(Extractor):
    def subject(self, caller: Caller) -> str:
        if caller.client and caller.credential:
            return caller.credential.key_subject
        return caller.address.subject

    def named(self, who: str, client: Client | None) -> list[str]:
        cuts = (at for at, character in enumerate(who) if character == "/")
        keys = [key_subject(client_subject(who[:at]), who[at + 1 :]) for at in cuts]
        return address_subjects(who) or keys


class _Global(Extractor):
    def subject(self, caller: Caller) -> str:
        return GLOBAL

    def named(self, who: str, client: Client | None) -> list[str]:
        return [GLOBAL] if who == GLOBAL else []


class _Lenient(Extractor):
    """Counts what it cannot read as lacking, so that it never refuses a request."""

    def __init__(self, inner: Extractor) -> None:
        self._inner = inner

    def subject(self, caller: Caller) -> str:
        try:
            return self._inner.subject(caller)
        except HttpError:
            return caller.address.subject

    def by_item(self, caller: Caller, items: list[Item]) -> list[list[str]]:
        try:
            return self._inner.by_item(caller, items)
        except HttpError:
            return [[caller.address.subject]] * len(items)

    def named(self, who: str, client: Client | None) -> list[str]:
        return self._inner.named(who, client)


class _First(_Lenient):
    def subject(self, caller: Caller) -> str:
        return all_subjects(self._inner, caller)[0]


class _Compound(Extractor):
    def __init__(self, parts: list[Extractor]) -> None:
        self.parts = parts

    def subject(self, caller: Caller) -> str:
        try:
            return "|".join([part.subject(caller) for part in self.parts])
        except SeveralSubjects:
            choices = product(*(all_subjects(part, caller) for part in self.parts))
            raise SeveralSubjects(map("|".join, choices)) from None

    def by_item(self, caller: Caller, items: list[Item]) -> list[list[str]]:
        parts = [part.by_item(caller, items) for part in self.parts]
        combined = (map("|".join, product(*each)) for each in zip(*parts, strict=True))
        return [SeveralSubjects(subjects).subjects for subjects in combined]

    def named(self, who: str, client: Client | None) -> list[str]:
        texts = who.split("|")
        if len(texts) != len(self.parts):
            return []
        choices = (part.named(text, client) for part, text in zip(self.parts, texts, strict=True))
        return ["|".join(each) for each in product(*choices)]


_PLAIN: dict[str, Extractor] = {
    "ip": _Address(),
    "client": _Client(),
    "key": _Key(),
    "global": _Global(),
}


def extractor(
    per: Sequence[Source],
    key_places: Sequence[Source],
    patterns: Sequence[str] = (),
    lenient: bool = False,
    keeps_spaces: bool = True,
    geo: Geo = NO_GEO,
) -> Extractor:
    """`patterns` are the paths in which a `path:` source finds its segment.

    A quota `keeps_spaces` within a value, since its usage is stored and billed under that name.
    """
    parts: list[Extractor] = []
    for source in per:
        if source.kind in FIELDS:
            parts.append(_Place(GeoField(geo, source.kind)))
        elif source.kind in _PLAIN:
            parts.append(_Network(int(source.name)) if source.name else _PLAIN[source.kind])
        else:
            value = value_extractor(source, key_places, patterns, keeps_spaces)
            parts.append(_Lenient(value) if lenient else value)
    if len(parts) == 1:
        return parts[0]
    return _Lenient(_Compound(parts)) if lenient else _Compound(parts)


def sticky_extractor(
    source: Source, key_places: Sequence[Source], patterns: Sequence[str], geo: Geo
) -> Extractor:
    """Gives one subject for any request."""
    return _First(extractor([source], key_places, patterns, lenient=True, geo=geo))
