"""Extractors for text that a request carries: in a header, its path, its query or its body."""

from collections.abc import Sequence
from itertools import islice

from multidict import istr

from gateway.config.sources import Source
from gateway.http.batch import Item
from gateway.http.body import CONTAINER, NO_BODY, NULL
from gateway.http.errors import ClientError
from gateway.http.fields import host_name
from gateway.http.parameters import cookie_values, query_values
from gateway.http.spelling import FIELD_NAMES, fold_account, fold_value
from gateway.identity.caller import Caller, Client
from gateway.rules import paths
from gateway.rules.extractor import MAX_SUBJECTS, Extractor, SeveralSubjects, address_subjects
from gateway.rules.model import model_of
from gateway.rules.readings import decode, is_plain, normalise, readings
from gateway.subjects import (
    HASHED,
    looks_secret,
    value_subject,
)

_COOKIE = istr("Cookie")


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
    def __init__(self, source: Source, secret: bool, keeps_spaces: bool) -> None:
        super().__init__(source, secret, keeps_spaces)
        self._name = istr(source.name)

    def _fold(self, text: str) -> str:
        return text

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
        first = islice(distinct, MAX_SUBJECTS + 1)  # hashing thousands would hold the loop
        raise SeveralSubjects([value_subject(each, True) if each else lacking for each in first])


class _Query(_Value):
    def _values(self, caller: Caller) -> Sequence[str]:
        return query_values(caller.request.query, FIELD_NAMES[self._source.name])


class _Json(_Value):
    def _values(self, caller: Caller) -> Sequence[str]:
        return (caller.body or NO_BODY).values(self._source)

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


class _Visitor(_Value):
    def _values(self, caller: Caller) -> Sequence[str]:
        return [caller.visitor.id] if caller.visitor else ()


class _Model(_Value):
    def _values(self, caller: Caller) -> Sequence[str]:
        return [model_of(caller)]


class _Form(_Json):
    def _values(self, caller: Caller) -> Sequence[str]:
        in_query = query_values(caller.request.query, FIELD_NAMES[self._source.name])
        return [*in_query, *super()._values(caller)]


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


def value_extractor(
    source: Source, key_places: Sequence[Source], patterns: Sequence[str], keeps_spaces: bool
) -> Extractor:
    holds_key = source._replace(kind=source.kind.replace("form", "query")) in key_places
    secret = holds_key or source.kind == "cookie" or looks_secret(source.name.lower())
    if source.kind == "path":
        return _Path(source, secret, keeps_spaces, patterns)
    return (_VALUES.get(str(source)) or _VALUES[source.kind])(source, secret, keeps_spaces)
