"""The shape of [upstreams.*]."""

import ssl
from collections import Counter
from collections.abc import Iterator
from typing import Annotated, Literal

from pydantic import BeforeValidator, Discriminator, Field, Tag, model_validator

from gateway.config import sources, values
from gateway.config.conditions import Condition, empty_conditions
from gateway.config.endpoints import Endpoint, ServerUrl
from gateway.config.section import Conflict, Section
from gateway.config.values import Many, ManyOrNone
from policies.model import Pace

_FRAMING = {"connection", "content-length", "transfer-encoding", "upgrade", "expect"}


def _kind_of_priority(entry: object) -> str:
    return "[condition]" if isinstance(entry, dict | Condition) else "[tier]"


_Priority = Annotated[
    Annotated[values.Label, Tag("[tier]")] | Annotated[Condition, Tag("[condition]")],
    Discriminator(_kind_of_priority),
]


def _kind_of_in_flight(value: object) -> str:
    return "[word]" if isinstance(value, str) and value.strip().isalpha() else "[number]"


_InFlight = Annotated[
    Annotated[values.Count, Tag("[number]")] | Annotated[Literal["auto"], Tag("[word]")],
    Discriminator(_kind_of_in_flight),
]
# The default size with "auto": a burst must be able to wait while the limit rises.
_AUTO_SIZE = 1_000


class Queue(Section):
    rate: values.Rate | None = None
    in_flight: _InFlight | None = None
    size: Annotated[values.Whole, Field(ge=0, le=1_000_000)] = 100
    max_wait: values.Timeout = 10
    priority: ManyOrNone[_Priority] = Field(default_factory=list)
    pause_on: values.Statuses = frozenset()

    @model_validator(mode="before")
    @classmethod
    def _larger_if_auto(cls, given: object) -> object:
        if isinstance(given, dict) and given.get("in_flight") == "auto":
            return {"size": _AUTO_SIZE} | given
        return given

    @property
    def is_auto(self) -> bool:
        return self.in_flight == "auto"

    @property
    def tiers(self) -> list[str]:
        return [each for each in self.priority if isinstance(each, str)]

    def pace(self, name: str) -> Pace:
        interval = -(-self.rate.period // self.rate.units) if self.rate else 0
        return Pace(name, interval, self.in_flight if isinstance(self.in_flight, int) else 0)

    def conflicts(self) -> Iterator[Conflict]:
        if not self.rate and not self.in_flight:
            yield (), 'give rate, in_flight or both, such as rate = "10/s"'
        yield from empty_conditions("priority", self.priority)


def _header_conflicts(set_headers: dict[str, str]) -> Iterator[Conflict]:
    for name, value in set_headers.items():
        if name.lower() in _FRAMING or (name.lower() == "host" and not value):
            yield ("set_headers", name), "HTTP itself needs this header as it is; remove it"


class PoolServer(Section):
    url: ServerUrl
    set_headers: dict[values.HeaderName, values.HeaderValue] = Field(default={}, repr=False)

    def endpoint(self) -> Endpoint:
        return self.url._replace(set_headers=tuple(self.set_headers.items()))

    def conflicts(self) -> Iterator[Conflict]:
        return _header_conflicts(self.set_headers)


_UrlOrTable = Annotated[
    PoolServer, BeforeValidator(lambda value: value if isinstance(value, dict) else {"url": value})
]


class Upstream(Section):
    url: Many[Annotated[Endpoint, values.ReadAs(_UrlOrTable, PoolServer.endpoint)]]
    ca: values.ReadableFile | None = None
    preserve_host: bool = True
    set_headers: dict[values.HeaderName, values.HeaderValue] = Field(default={}, repr=False)
    connect_timeout: values.Timeout = 5
    read_timeout: values.Timeout = 60
    idle_timeout: values.Delay = 1.5  # under the 2 s after which gunicorn closes a connection
    health_path: values.PlainPath | None = None
    sticky: sources.Per | None = None
    queue: Queue | None = None

    @property
    def servers(self) -> dict[str, Endpoint]:
        """By name. One address may be listed again, with another key or base path."""
        servers: dict[str, Endpoint] = {}
        listed: Counter[str] = Counter()
        for each in self.url:
            listed[each.url] += 1
            servers[f"{each.url}#{listed[each.url]}".removesuffix("#1")] = each
        return servers

    def for_server(self, endpoint: Endpoint) -> "Upstream":
        """As if this were the only server, with its headers laid over the upstream's."""
        replaced = {name.lower() for name, _ in endpoint.set_headers}
        kept = {name: v for name, v in self.set_headers.items() if name.lower() not in replaced}
        url, set_headers = [endpoint._replace(set_headers=())], kept | dict(endpoint.set_headers)
        return self.model_copy(update={"url": url, "set_headers": set_headers})

    @property
    def conditions(self) -> list[Condition]:
        priority = self.queue.priority if self.queue else []
        return [each for each in priority if isinstance(each, Condition)]

    def context(self) -> ssl.SSLContext | None:
        if any(endpoint.tls for endpoint in self.url):
            return ssl.create_default_context(cafile=self.ca)
        return None

    def conflicts(self) -> Iterator[Conflict]:
        yield from _header_conflicts(self.set_headers)
        try:
            if self.ca and not self.context():
                yield ("ca",), "it is only for an https:// url"
        except OSError:
            yield ("ca",), "it must hold PEM certificates"
