"""What a limit counts by: one extractor for each kind of `per`."""

from collections.abc import Iterable, Sequence
from itertools import islice, product

from multidict import istr

from gateway.addresses import network_subject, parse_address
from gateway.config.geo import FIELDS, NO_GEO, Geo, asn_name
from gateway.config.sources import Source
from gateway.http.batch import Item
from gateway.http.body import CONTAINER, NO_BODY, NULL
from gateway.http.errors import ClientError, HttpError
from gateway.http.fields import host_name
from gateway.http.parameters import cookie_values, query_values
from gateway.http.spelling import FIELD_NAMES, fold_account, fold_value
from gateway.identity.caller import Caller, Client
from gateway.identity.geo import GeoField
from gateway.rules import paths
from gateway.rules.model import model_of
from gateway.rules.readings import decode, is_plain, normalise, readings
from gateway.subjects import (
    GLOBAL,
    HASHED,
    client_subject,
    key_subject,
    looks_secret,
    value_subject,
)

_COOKIE = istr("Cookie")
_MAX_SUBJECTS = 8  # of one request under one limit
_TOO_MANY_SUBJECTS = (
    "a cookie or the path has too many values; clear this site's cookies, or send the path plainly"
)


class SeveralSubjects(Exception):
    """The request is charged to each of these, since the origin might take it for any."""

    def __init__(self, subjects: Iterable[str]) -> None:
        """Raises ClientError if they are too many."""
        self.subjects = list(islice(subjects, _MAX_SUBJECTS + 1))
        if len(self.subjects) > _MAX_SUBJECTS:
            raise ClientError(_TOO_MANY_SUBJECTS)


class Extractor:
    def subject(self, caller: Caller) -> str:
        """Whose bucket this request is charged to. Raises HttpError, or SeveralSubjects."""
        raise NotImplementedError

    def named(self, who: str, client: Client | None) -> list[str]:
        """Every subject that `top` would show as `who`: a value can look like an address."""
        raise NotImplementedError


def all_subjects(extractor: Extractor, caller: Caller) -> list[str]:
    try:
        return [extractor.subject(caller)]
    except SeveralSubjects as several:
        return several.subjects


def parts_named(extractor: Extractor, who: str) -> list[str]:
    """How `who` could appear within a compound subject."""
    parts = extractor.parts if isinstance(extractor, _Compound) else []
    return [subject for part in parts for subject in part.named(who, None)]


def subjects_by_item(extractor: Extractor, caller: Caller, items: list[Item]) -> list[list[str]]:
    """For each item of a batch. The rest of the request is read only once. Raises HttpError."""
    if isinstance(extractor, _Json | _Form | _Lenient | _Compound):
        return extractor.by_item(caller, items)
    return [all_subjects(extractor, caller)] * len(items)


class OfItem(Extractor):
    """Takes a batch for one of its items."""

    def __init__(self, inner: Extractor, item: Item) -> None:
        self._inner = inner
        self._item = item

    def subject(self, caller: Caller) -> str:
        return subjects_by_item(self._inner, caller, [self._item])[0][0]

    def named(self, who: str, client: Client | None) -> list[str]:
        return self._inner.named(who, client)


def address_subjects(who: str) -> list[str]:
    address = parse_address(who.removesuffix("/64"))
    return [address.subject] if address else []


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


class _Value(Extractor):
    """Text from the request. A request without it counts by its address."""

    def __init__(self, source: Source, secret: bool, keeps_spaces: bool) -> None:
        self._keeps_spaces = keeps_spaces
        self._source = source
        self._secret = secret

    def _values(self, caller: Caller) -> Sequence[str]:
        raise NotImplementedError

    def _fold(self, text: str) -> str:
        return fold_value(text) if self._keeps_spaces else fold_account(text)

    def subject(self, caller: Caller) -> str:
        values = self._values(caller)
        value = self._fold(values[0]) if values else ""
        if len(values) > 1 and any(self._fold(other) != value for other in values):
            return self._among(values, caller)
        return self._subject_of(value, caller)

    def by_item(self, caller: Caller, items: list[Item]) -> list[list[str]]:
        outside = set(map(self._fold, self._values(caller)))
        subjects: dict[str, list[str]] = {}
        found = []
        for item in items:
            values = [*outside.union(map(self._fold, item.get(self._source, ())))] or [""]
            if len(values) > 1:
                self._among(values, caller)
            if values[0] not in subjects:
                subjects[values[0]] = [self._subject_of(values[0], caller)]
            found.append(subjects[values[0]])
        return found

    def _subject_of(self, value: str, caller: Caller) -> str:
        if value.startswith(CONTAINER):
            raise ClientError(f"{self._source} is an array or an object; send text or a number")
        if not value or value == NULL:
            return caller.address.subject
        return value_subject(value, self._secret)

    def _among(self, values: Sequence[str], caller: Caller) -> str:
        """The origin might use a different value from the one that we count."""
        raise ClientError(f"{self._source} has two different values; send it once")

    def named(self, who: str, client: Client | None) -> list[str]:
        # A secret is named only by its hash, since a `who` that has usage is logged.
        if who.startswith(HASHED):
            return [value_subject(who)]
        return address_subjects(who) + [value_subject(self._fold(who))] * (not self._secret)


class _Header(_Value):
    def _fold(self, text: str) -> str:
        return text

    def __init__(self, source: Source, secret: bool, keeps_spaces: bool) -> None:
        super().__init__(source, secret, keeps_spaces)
        self._name = istr(source.name)

    def _values(self, caller: Caller) -> Sequence[str]:
        lines = caller.request.headers.getall(self._name, ())
        if len(lines) > 1:  # even equal ones: joined by a comma, they are another value
            raise ClientError("a header that a limit counts by is repeated; send it once")
        return lines


class _ForwardedHost(_Header):
    def _fold(self, text: str) -> str:
        return host_name(text)

    def _values(self, caller: Caller) -> Sequence[str]:
        """The origin gets ours, unless a trusted proxy sent one."""
        request = caller.request
        return (super()._values(caller) if request.trusted else ()) or [request.host]


class _Host(_Value):
    def _fold(self, text: str) -> str:
        return host_name(text)

    def _values(self, caller: Caller) -> Sequence[str]:
        return [caller.request.host]  # a target in absolute form overrides the header


class _Claim(_Header):
    def subject(self, caller: Caller) -> str:
        claim = caller.client and caller.credential and caller.credential.claims
        return (claim and claim.get(self._source.name)) or caller.address.subject


class _Cookie(_Value):
    def _fold(self, text: str) -> str:
        return text

    def _values(self, caller: Caller) -> Sequence[str]:
        lines = caller.request.headers.getall(_COOKIE, None)
        return cookie_values(lines, FIELD_NAMES[self._source.name]) if lines else ()

    def _among(self, values: Sequence[str], caller: Caller) -> str:
        """A browser sends one for each Path and Domain, and its user cannot help that."""
        lacking, distinct = caller.address.subject, dict.fromkeys(values)
        raise SeveralSubjects(value_subject(v, True) if v else lacking for v in distinct)


class _Query(_Value):
    def _values(self, caller: Caller) -> Sequence[str]:
        return query_values(caller.request.query, FIELD_NAMES[self._source.name])


class _Json(_Value):
    def _values(self, caller: Caller) -> Sequence[str]:
        return (caller.body or NO_BODY).values(self._source)


class _Visitor(_Value):
    def _values(self, caller: Caller) -> Sequence[str]:
        return [caller.visitor.id] if caller.visitor else ()


class _Model(_Value):
    def _values(self, caller: Caller) -> Sequence[str]:
        return [model_of(caller)]


class _Form(_Query):
    def _values(self, caller: Caller) -> Sequence[str]:
        return [*super()._values(caller), *(caller.body or NO_BODY).values(self._source)]


class _Path(_Value):
    def __init__(
        self, source: Source, secret: bool, keeps_spaces: bool, patterns: Sequence[str]
    ) -> None:
        super().__init__(source, secret, keeps_spaces)
        naming = [pattern for pattern in patterns if f"{{{source.name}}}" in pattern]
        self._patterns = [each for p in naming for each in paths.capturing(p, source.name)]

    def _values(self, caller: Caller) -> Sequence[str]:
        """The segment in each reading of the path, with the normalised one first."""
        path = caller.request.path
        values = self._captured(normalise(path))
        if not is_plain(path):
            found = (value for each in readings(path) or () for value in self._captured(each))
            values += map(decode, dict.fromkeys(found))
        return values

    def _captured(self, path: str) -> list[str]:
        for pattern in self._patterns:
            if found := pattern.captured(path):
                return list(filter(None, found))
        return []

    def _among(self, values: Sequence[str], caller: Caller) -> str:
        folded = dict.fromkeys(map(self._fold, values))
        raise SeveralSubjects(dict.fromkeys(self._subject_of(each, caller) for each in folded))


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
            return subjects_by_item(self._inner, caller, items)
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
        parts = [subjects_by_item(part, caller, items) for part in self.parts]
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
_VALUES: dict[str, type[_Value]] = {
    "host": _Host,
    "header:host": _Host,
    "header:x-forwarded-host": _ForwardedHost,
    "header": _Header,
    "claim": _Claim,
    "cookie": _Cookie,
    "query": _Query,
    "form": _Form,
    "json": _Json,
    "model": _Model,
    "visitor": _Visitor,
}


def _part(
    source: Source, key_places: Sequence[Source], patterns: Sequence[str], keeps_spaces: bool
) -> Extractor:
    if source.kind in _PLAIN:
        return _Network(int(source.name)) if source.name else _PLAIN[source.kind]
    holds_key = source._replace(kind=source.kind.replace("form", "query")) in key_places
    secret = holds_key or source.kind == "cookie" or looks_secret(source.name.lower())
    if source.kind == "path":
        return _Path(source, secret, keeps_spaces, patterns)
    return (_VALUES.get(str(source)) or _VALUES[source.kind])(source, secret, keeps_spaces)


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
    parts = [
        _Place(GeoField(geo, source.kind))
        if source.kind in FIELDS
        else _part(source, key_places, patterns, keeps_spaces)
        for source in per
    ]
    if lenient:
        parts = [_Lenient(part) if isinstance(part, _Value) else part for part in parts]
    if len(parts) == 1:
        return parts[0]
    return _Lenient(_Compound(parts)) if lenient else _Compound(parts)


def sticky_extractor(
    source: Source, key_places: Sequence[Source], patterns: Sequence[str], geo: Geo
) -> Extractor:
    """Gives one subject for any request."""
    return _First(extractor([source], key_places, patterns, lenient=True, geo=geo))
