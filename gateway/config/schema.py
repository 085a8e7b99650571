"""The shape of gateway.toml. docs/configuration.md says what each key means."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationInfo, field_validator

from gateway.addresses import ListFile, Networks
from gateway.config import ranges, sources, values
from gateway.config.admin import Admin
from gateway.config.conditions import Condition, empty_conditions
from gateway.config.decide import Decide, conflicts_without_upstream
from gateway.config.digests import KeyDigest
from gateway.config.endpoints import Endpoint, Listen, StoreUrl
from gateway.config.events import Events
from gateway.config.geo import FIELDS, NO_GEO, Geo
from gateway.config.keys import Keys
from gateway.config.limits import NO_CLAIMS, NO_CLIENTS, Limit, unnamed_segment
from gateway.config.prices import Price
from gateway.config.responses import Responses
from gateway.config.section import Conflict, Key, Section
from gateway.config.sources import Source
from gateway.config.tls import Tls
from gateway.config.upstreams import Upstream
from gateway.config.values import ManyOrNone
from gateway.config.visitors import Visitors

_THIS_MACHINE = {"127.0.0.1", "localhost", "0.0.0.0", "::"}


class Server(Section):
    listen: ManyOrNone[Listen] = Field(default=[Endpoint("127.0.0.1", 8080)])
    trusted_proxies: ranges.AnyNetworks = Field(default_factory=Networks)
    client_ip_header: values.HeaderName = "X-Forwarded-For"
    proxy_protocol: bool = False
    tls: Tls | None = None
    workers: Annotated[values.Whole, Field(ge=1, le=256)] = 1
    cors_origins: ManyOrNone[values.Origin] = Field(default_factory=list)
    usage_path: values.PlainPath | None = None
    header_timeout: values.Timeout = 10
    stall_timeout: values.Timeout = 60
    idle_timeout: values.Timeout = 75
    drain_delay: values.Delay = 0
    drain_timeout: values.Delay = 25

    @field_validator("workers")
    @classmethod
    def _check_workers(cls, workers: int, info: ValidationInfo) -> int:
        if workers > 1 and not values.surroundings(info).has_redis:
            raise ValueError(
                "without Redis each worker would grant the whole limit;"
                " set [store] url, or use one worker"
            )
        return workers

    @property
    def endpoints(self) -> list[Endpoint]:
        secure = self.tls.listen if self.tls else []
        return [*self.listen, *(endpoint._replace(tls=True) for endpoint in secure)]

    def conflicts(self) -> Iterator[Conflict]:
        if not self.endpoints:
            yield ("listen",), "give an address here or in tls"
        if self.proxy_protocol and not self.trusted_proxies:
            yield ("proxy_protocol",), "only trusted_proxies may send a PROXY header; list yours"


class Store(Section):
    url: StoreUrl = None
    prefix: Annotated[str, Field(pattern=r"^[A-Za-z0-9_.:/-]{1,64}$")] = "gateway"
    timeout: values.Timeout = 0.25
    on_failure: Literal["local", "allow", "deny"] = "local"
    file: values.File = Field(default="gateway.db", validate_default=True)


class Log(Section):
    access: bool = False


class Route(Condition):
    unless: ManyOrNone[Condition] = Field(default_factory=list)
    upstream: str | None = None
    strip_prefix: values.PlainPath | None = None
    restore_prefix: bool = False
    require_key: bool = False
    exempt: bool = False
    deny: bool = False
    max_body: values.Size | None = None

    @field_validator("upstream")
    @classmethod
    def _check_upstream(cls, upstream: str, info: ValidationInfo) -> str:
        known = values.surroundings(info).upstreams
        if known and upstream not in known:
            raise ValueError(
                f"{values.suggest(upstream, known)}the upstreams are {', '.join(known)}"
            )
        return upstream

    @field_validator("require_key")
    @classmethod
    def _check_require_key(cls, required: bool, info: ValidationInfo) -> bool:
        if required and not values.surroundings(info).knows_clients:
            raise ValueError(NO_CLIENTS)
        return required

    @property
    def holds_always(self) -> bool:
        return super().holds_always and not self.unless

    @property
    def is_blocklist(self) -> bool:
        return self.deny and bool(self.ip or self.asn or self.country)

    @property
    def tests_body(self) -> bool:
        return any(each.body_tests for each in (self, *self.unless))

    def __str__(self) -> str:
        exceptions = " or ".join(map(str, self.unless))
        return super().__str__() + (f", unless {exceptions}" if exceptions else "")

    def conflicts(self) -> Iterator[Conflict]:
        yield from empty_conditions("unless", self.unless)
        if self.restore_prefix and not self.strip_prefix:
            yield ("restore_prefix",), "it puts back what strip_prefix takes off, so set that too"
        if self.deny:
            for name in self.given("strip_prefix", "require_key", "max_body"):
                yield (name,), "a denied route forwards nothing; remove it"


def _with_upstream(route: Route, info: ValidationInfo) -> Route:
    known = values.surroundings(info).upstreams
    if route.upstream or route.deny or not known:
        return route
    if len(known) > 1:
        raise ValueError(f"say which upstream it goes to: {', '.join(known)}")
    return route.model_copy(update={"upstream": known[0]})


class Client(BaseModel):
    # Not a Section: there may be 100,000 of these, and they have no conflicts to look for.
    model_config = ConfigDict(extra="forbid")

    keys: ManyOrNone[KeyDigest] = Field(default_factory=list)
    # What is left out comes from the client's token, or from the lookup service.
    tier: values.Label | None = None
    billing_day: Annotated[values.Whole, Field(ge=1, le=31)] | None = None
    limits: dict[str, Any] | None = None  # read once the limits themselves are known to be right


class ClientsFile(Section):
    clients: dict[values.Label, Client] = Field(default_factory=dict)


class Settings(ClientsFile):
    server: Server = Server()
    store: Store = Field(default={}, validate_default=True)
    admin: Admin = Admin()
    log: Log = Log()
    responses: Responses = Responses()
    events: Events | None = None
    decide: Decide | None = None
    upstreams: dict[values.Name, Upstream] = Field(default={}, validate_default=True)
    routes: list[Annotated[Route, AfterValidator(_with_upstream)]] = Field(
        default=[], validate_default=True
    )
    keys: Keys = Keys()
    visitors: Visitors | None = None
    geo: Geo = NO_GEO
    prices: dict[values.Label, Price] = Field(default_factory=dict)
    limits: dict[values.Name, Limit] = Field(default_factory=dict)

    @field_validator("upstreams")
    @classmethod
    def _check_upstreams(
        cls, upstreams: dict[str, Upstream], info: ValidationInfo
    ) -> dict[str, Upstream]:
        # pydantic leaves out a field that failed its check, and gives None for one that is unset.
        if not upstreams and not info.data.get("decide", True):
            raise ValueError('add your service: [upstreams.api] with url = "http://127.0.0.1:9000"')
        return upstreams

    @field_validator("routes")
    @classmethod
    def _default_route(cls, routes: list[Route], info: ValidationInfo) -> list[Route]:
        known = values.surroundings(info).upstreams
        if not routes and len(known) > 1:
            raise ValueError("with several upstreams, add [[routes]] to say which gets what")
        return routes or [Route.model_construct(upstream=known[0] if known else None)]

    @property
    def client_endpoints(self) -> list[Endpoint]:
        """A gateway that only decides for another proxy has none."""
        return self.server.endpoints if self.upstreams else []

    def conflicts(self) -> Iterator[Conflict]:
        if not self.upstreams:
            yield from conflicts_without_upstream(self.server, self.routes, self.limits)
        own = {
            endpoint.port for endpoint in self.server.endpoints if endpoint.host in _THIS_MACHINE
        }
        for name, upstream in self.upstreams.items():
            if any(url.host in _THIS_MACHINE and url.port in own for url in upstream.url):
                fix = "that is the gateway's own address; give it another with listen or --listen"
                yield ("upstreams", name, "url"), fix
            if upstream.sticky and (fix := self._why_never_found(upstream.sticky, name)):
                yield ("upstreams", name, "sticky"), fix
        for key, networks in self._granting_networks():
            if fix := ranges.too_wide_to_grant(networks):
                yield key, fix
        for field in FIELDS:
            used = Source(field) in self.sources or any(getattr(c, field) for c in self.conditions)
            if used and not self.geo.with_field(field):
                yield ("geo", "files"), f"no database has {field}; add an .mmdb file that does"

    def _granting_networks(self) -> Iterator[tuple[Key, Networks | None]]:
        yield ("server", "trusted_proxies"), self.server.trusted_proxies
        granting: dict[Key, Sequence[object]] = {}
        for index, route in enumerate(self.routes):
            if route.exempt:
                yield ("routes", index, "ip"), route.ip
            granting["routes", index, "unless"] = route.unless
        for name, limit in self.limits.items():
            granting["limits", name, "unless"] = limit.unless
        for name, upstream in self.upstreams.items():
            if upstream.queue:
                granting["upstreams", name, "queue", "priority"] = upstream.queue.priority
        for key, entries in granting.items():
            for index, entry in enumerate(entries):
                if isinstance(entry, Condition):
                    yield (*key, index, "ip"), entry.ip

    def _why_never_found(self, source: Source, upstream: str) -> str:
        if source.kind == "claim" and not (self.keys.jwt or self.keys.lookup):
            return NO_CLAIMS
        paths = [path for r in self.routes if r.upstream == upstream for path in r.path or ()]
        return unnamed_segment(source, paths, "the path of a route to this upstream")

    @property
    def sources(self) -> set[Source]:
        """All that name a limit's subject or its parts, or choose a sticky upstream's server."""
        sticky = {upstream.sticky for upstream in self.upstreams.values() if upstream.sticky}
        return sticky.union(*(limit.per + limit.breakdown for limit in self.limits.values()))

    @property
    def conditions(self) -> list[Condition]:
        return [
            *(each for route in self.routes for each in (route, *route.unless)),
            *(each for limit in self.limits.values() for each in limit.conditions),
            *(each for upstream in self.upstreams.values() for each in upstream.conditions),
        ]

    @property
    def body_sources(self) -> set[Source]:
        tested = {source for each in self.conditions for source in each.body_tests}
        return tested | {each for each in self.sources if each.kind in sources.BODY_KINDS}

    @property
    def counted_headers(self) -> set[str]:
        """Those that hold a key or a limit's subject, or that a condition tests."""
        named = {each.name for each in (*self.keys.places, *self.sources) if each.kind == "header"}
        return named.union(*(each.tested_headers for each in self.conditions))

    @property
    def lists(self) -> list[ListFile]:
        networks = self.server.trusted_proxies, *(each.ip for each in self.conditions)
        return [file for each in networks if each for file in each.lists]

    @property
    def files(self) -> list[Path]:
        """The other files that these settings draw on."""
        named = [self.keys.file, *(upstream.ca for upstream in self.upstreams.values())]
        named += [each.path for each in self.lists] + [each.path for each in self.geo.files]
        if tls := self.server.tls:
            named += tls.files
        if self.keys.jwt and self.keys.jwt.public_key:
            named.append(self.keys.jwt.public_key.file)
        if self.responses.page:
            named.append(self.responses.page.file)
        return [path for path in named if path]
