"""The shape of gateway.toml. docs/configuration.md says what each key means."""

import ssl
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationInfo, field_validator

from gateway.addresses import Networks
from gateway.config import values
from gateway.config.limits import NO_CLIENTS, Condition, Limit
from gateway.config.section import Conflict, Section
from gateway.config.values import BEARER, Endpoint, Many, ManyOrNone, Source
from policies.model import Pace

ANY_AUDIENCE = "*"

# RFC 7518 section 3.2: an HMAC key is at least as long as the hash.
_SHORTEST_SECRET = 32
_THIS_MACHINE = {"127.0.0.1", "localhost", "0.0.0.0", "::"}
_FRAMING = {"connection", "content-length", "transfer-encoding", "upgrade", "expect"}


class Tls(Section):
    listen: Many[values.Listen]
    cert: values.ReadableFile
    key: values.ReadableFile

    def context(self) -> ssl.SSLContext:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.minimum_version = ssl.TLSVersion.TLSv1_2
        context.set_alpn_protocols(["http/1.1"])
        context.load_cert_chain(self.cert, self.key, password="")  # never a prompt
        return context

    def conflicts(self) -> Iterator[Conflict]:
        try:
            self.context()
        except OSError:
            yield ("cert",), "cert must be a PEM certificate chain, and key its unencrypted PEM key"


class Server(Section):
    listen: ManyOrNone[values.Listen] = Field(default=[Endpoint("127.0.0.1", 8080)])
    trusted_proxies: values.AnyNetworks = Field(default_factory=Networks)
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
            yield ("proxy_protocol",), "only trusted_proxies may use it, so list yours there"


class Store(Section):
    url: values.StoreUrl = None
    prefix: Annotated[str, Field(pattern=r"^[A-Za-z0-9_.:/-]{1,64}$")] = "gateway"
    timeout: values.Timeout = 0.25
    on_failure: Literal["local", "allow", "deny"] = "local"
    file: values.File = Field(default="gateway.db", validate_default=True)


class Admin(Section):
    listen: values.Listen | None = None
    token: values.HeaderValue = Field(default="", repr=False)


class Log(Section):
    access: bool = False


class Queue(Section):
    rate: values.Rate | None = None
    in_flight: values.Count | None = None
    size: Annotated[values.Whole, Field(ge=0, le=1_000_000)] = 100
    max_wait: values.Timeout = 10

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


class Route(Condition):
    upstream: str | None = None
    strip_prefix: values.PlainPath | None = None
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

    def conflicts(self) -> Iterator[Conflict]:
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


class Jwt(Section):
    jwks_url: values.WebUrl | None = None
    secret: str | None = Field(default=None, repr=False)
    public_key: values.PemKey | None = None
    issuer: str | None = None
    audience: Many[str] | None = None
    client_claim: str = "sub"
    tier_claim: str | None = None

    def conflicts(self) -> Iterator[Conflict]:
        if len(self.given("jwks_url", "secret", "public_key")) != 1:
            yield (), "give exactly one of jwks_url, secret and public_key"
        if self.jwks_url and not self.audience:
            yield (
                ("audience",),
                "this is required with jwks_url, or a token that the provider issued for another"
                ' application would pass; give your tokens\' "aud", or "*" if they have none',
            )
        if self.audience and not all(map(str.strip, self.audience)):
            yield ("audience",), 'it is empty; give your tokens\' "aud", or "*" if they have none'
        elif self.audience and ANY_AUDIENCE in self.audience and len(self.audience) > 1:
            yield ("audience",), '"*" accepts every audience, so it stands alone'
        if self.secret is not None and "-----BEGIN" in self.secret:
            yield ("secret",), "this is a PEM key; a public one goes in public_key"
        elif self.secret is not None and len(self.secret.encode()) < _SHORTEST_SECRET:
            yield ("secret",), f"use at least {_SHORTEST_SECRET} bytes, or it can be guessed"


class Keys(Section):
    places: Many[values.KeyPlace] = Field(
        default=[Source("header", "x-api-key"), BEARER], alias="from"
    )
    unlisted: Literal["anonymous", "accept"] = "anonymous"
    file: values.ReadableFile | None = None
    lookup: values.WebUrl | None = None
    jwt: Jwt | None = None

    def conflicts(self) -> Iterator[Conflict]:
        if self.unlisted == "accept" and len(set(self.places)) > 1:
            yield (
                ("from",),
                'with unlisted = "accept" name one place, such as from = "header:X-API-Key",'
                " or a made-up second key would get a fresh allowance",
            )
        if self.unlisted == "accept" and self.lookup:
            yield ("unlisted",), "lookup already decides about unlisted keys; remove one of the two"


class Client(BaseModel):
    # Not a Section: there may be 100,000 of these, and they have no conflicts to look for.
    model_config = ConfigDict(extra="forbid")

    keys: ManyOrNone[values.KeyDigest] = Field(default_factory=list)
    # What is left out comes from the client's token, or from the lookup service.
    tier: values.Label | None = None
    billing_day: Annotated[values.Whole, Field(ge=1, le=31)] | None = None


class ClientsFile(Section):
    clients: dict[values.Label, Client] = Field(default_factory=dict)


class Settings(ClientsFile):
    server: Server = Server()
    store: Store = Field(default={}, validate_default=True)
    admin: Admin = Admin()
    log: Log = Log()
    upstreams: dict[values.Name, Upstream] = Field(default={}, validate_default=True)
    routes: list[Annotated[Route, AfterValidator(_with_upstream)]] = Field(
        default=[], validate_default=True
    )
    keys: Keys = Keys()
    limits: dict[values.Name, Limit] = Field(default_factory=dict)

    @field_validator("upstreams")
    @classmethod
    def _check_upstreams(cls, upstreams: dict[str, Upstream]) -> dict[str, Upstream]:
        if not upstreams:
            raise ValueError('add your service: [upstreams.api] with url = "http://127.0.0.1:9000"')
        return upstreams

    @field_validator("routes")
    @classmethod
    def _default_route(cls, routes: list[Route], info: ValidationInfo) -> list[Route]:
        known = values.surroundings(info).upstreams
        if not routes and len(known) > 1:
            raise ValueError("with several upstreams, add [[routes]] to say which gets what")
        return routes or [Route.model_construct(upstream=name) for name in known]

    def conflicts(self) -> Iterator[Conflict]:
        own = {
            endpoint.port for endpoint in self.server.endpoints if endpoint.host in _THIS_MACHINE
        }
        for name, upstream in self.upstreams.items():
            if any(url.host in _THIS_MACHINE and url.port in own for url in upstream.url):
                fix = "that is the gateway's own address; give it another with listen or --listen"
                yield ("upstreams", name, "url"), fix

    @property
    def counted_headers(self) -> set[str]:
        """Those that hold a key or a limit's subject."""
        places = [*self.keys.places, *(per for limit in self.limits.values() for per in limit.per)]
        return {place.name for place in places if place.kind == "header"}

    @property
    def files(self) -> list[Path]:
        """The other files that these settings draw on."""
        named = [self.keys.file, *(upstream.ca for upstream in self.upstreams.values())]
        if tls := self.server.tls:
            named += tls.cert, tls.key
        if self.keys.jwt and self.keys.jwt.public_key:
            named.append(self.keys.jwt.public_key.file)
        return [path for path in named if path]
