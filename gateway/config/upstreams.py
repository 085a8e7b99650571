"""The shape of [upstreams.*]."""

import ssl
from collections.abc import Iterator
from typing import Annotated

from pydantic import Field

from gateway.config import sources, values
from gateway.config.section import Conflict, Section
from gateway.config.values import Many, ManyOrNone
from policies.model import Pace

_FRAMING = {"connection", "content-length", "transfer-encoding", "upgrade", "expect"}


class Queue(Section):
    rate: values.Rate | None = None
    in_flight: values.Count | None = None
    size: Annotated[values.Whole, Field(ge=0, le=1_000_000)] = 100
    max_wait: values.Timeout = 10
    priority: ManyOrNone[values.Label] = Field(default_factory=list)
    pause_on: values.Statuses = frozenset()

    def pace(self, name: str) -> Pace:
        interval = -(-self.rate.period // self.rate.units) if self.rate else 0
        return Pace(name, interval, self.in_flight or 0)

    def conflicts(self) -> Iterator[Conflict]:
        if not self.rate and not self.in_flight:
            yield (), 'give rate, in_flight or both, such as rate = "10/s"'


class Upstream(Section):
    url: Many[values.ServerUrl]
    ca: values.ReadableFile | None = None
    preserve_host: bool = True
    set_headers: dict[values.HeaderName, values.HeaderValue] = Field(default={}, repr=False)
    connect_timeout: values.Timeout = 5
    read_timeout: values.Timeout = 60
    idle_timeout: values.Delay = 1.5  # under the 2 s after which gunicorn closes a connection
    health_path: values.PlainPath | None = None
    sticky: sources.Per | None = None
    queue: Queue | None = None

    def context(self) -> ssl.SSLContext | None:
        if any(endpoint.tls for endpoint in self.url):
            return ssl.create_default_context(cafile=self.ca)
        return None

    def conflicts(self) -> Iterator[Conflict]:
        for name, value in self.set_headers.items():
            if name.lower() in _FRAMING or (name.lower() == "host" and not value):
                yield ("set_headers", name), "HTTP itself needs this header as it is; remove it"
        try:
            if self.ca and not self.context():
                yield ("ca",), "it is only for an https:// url"
        except OSError:
            yield ("ca",), "it must hold PEM certificates"
