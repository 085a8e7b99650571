"""The shape of a condition, which limits, routes and priorities share."""

import json
from collections.abc import Iterable, Iterator
from typing import Annotated

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
)

from gateway.config import geo, ranges, sources, values
from gateway.config.section import Conflict, Section
from gateway.config.sources import MODEL, Source
from gateway.config.values import Many
from gateway.config.visitors import needs_visitors

_OF_CALLER = ("ip", "asn", "country", "tier", "client", "visitor")

# TOML's `true` and `5` stand for what JSON and a query spell the same way.
_Value = Annotated[
    str, BeforeValidator(lambda v: json.dumps(v) if isinstance(v, int | float) else v)
]


class Condition(Section):
    methods: Many[values.Method] | None = None
    host: Many[values.HostPattern] | None = None
    path: Many[values.PathPattern] | None = None
    ip: ranges.SomeNetworks | None = None
    asn: Many[geo.Asn] | None = None
    country: Many[geo.Country] | None = None
    headers: dict[values.ConditionHeader, Many[str]] = Field(default_factory=dict)
    cookie: dict[values.Label, Many[_Value]] = Field(default_factory=dict)
    query: dict[values.Label, Many[_Value]] = Field(default_factory=dict)
    form: dict[values.Label, Many[_Value]] = Field(default_factory=dict)
    json_body: dict[sources.Pointer, Many[_Value]] = Field(default_factory=dict, alias="json")
    model: Many[values.Label] | None = None
    user_agent: Many[str] | None = None
    tier: Many[values.Label] | None = None
    client: Many[values.Label] | None = None
    visitor: Annotated[bool, AfterValidator(needs_visitors)] | None = None

    @property
    def holds_always(self) -> bool:
        given = any(getattr(self, name) for name in Condition.model_fields)
        return not given and self.visitor is None

    @property
    def on_caller(self) -> "Condition":
        """Only its tests of who is calling, which hold or fail for all of a caller's requests."""
        given = {name: getattr(self, name) for name in _OF_CALLER}
        return Condition.model_construct(**given)

    @property
    def tests_request(self) -> bool:
        return any(getattr(self, name) for name in Condition.model_fields if name not in _OF_CALLER)

    @property
    def body_tests(self) -> dict[Source, list[str]]:
        tests = {Source("json", pointer): each for pointer, each in self.json_body.items()}
        tests |= {Source("form", name): each for name, each in self.form.items()}
        return tests | {MODEL: self.model} if self.model else tests

    @property
    def tests_body(self) -> bool:
        return bool(self.body_tests)

    @property
    def tested_headers(self) -> set[str]:
        implied = {"user-agent": self.user_agent, "cookie": self.cookie}
        return {*map(str.lower, self.headers), *filter(implied.get, implied)}

    def __str__(self) -> str:
        """Without the values of headers, cookies, queries and bodies: they may be secret."""
        parts = [",".join(given) for given in (self.methods, self.host, self.path) if given]
        if self.ip:
            parts.append(f"from {self.ip}")
        for words, given in (
            ("from", self.asn),
            ("in", self.country),
            ("with", self.headers),
            ("with cookie", self.cookie),
            ("with query", self.query),
            ("with form field", self.form),
            ("with JSON", self.json_body),
            ("for model", self.model),
            ("by user agent", self.user_agent),
            ("of tier", self.tier),
            ("of client", self.client),
        ):
            if given:
                parts.append(f"{words} {','.join(given)}")
        if self.visitor is not None:
            parts.append("from a visitor" if self.visitor else "not from a visitor")
        return " ".join(parts) or "all"


def empty_conditions(key: str, entries: Iterable[object]) -> Iterator[Conflict]:
    for index, entry in enumerate(entries):
        if isinstance(entry, Condition) and entry.holds_always:
            yield (key, index), "an empty condition always holds; fill it or remove it"
