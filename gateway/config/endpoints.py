"""Where to listen and what to call: addresses, Unix sockets and URLs."""

import re
from ipaddress import ip_address
from pathlib import Path
from typing import Annotated, NamedTuple
from urllib.parse import urlsplit

from pydantic import (
    PlainValidator,
    ValidationInfo,
)

from gateway.config.values import as_file, as_text, from_text, readable, surroundings
from policies.stores.redis.link import Location, parse_location

MEMORY_URLS = ("memory", "memory://")


def is_loopback(host: str) -> bool:
    try:
        return ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host == "localhost"


class Endpoint(NamedTuple):
    """A TCP address, or a Unix socket's path."""

    host: str = ""
    port: int = 0
    path: str = ""
    tls: bool = False
    base_path: str = ""  # of an upstream, without a final slash
    set_headers: tuple[tuple[str, str], ...] = ()  # of one server of a pool; they may be secret

    def __repr__(self) -> str:
        return f"Endpoint({self.url}{self.base_path})"

    def __str__(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"unix:{self.path}" if self.path else f"{host}:{self.port}"

    @property
    def is_loopback(self) -> bool:
        return is_loopback(self.host)

    @property
    def url(self) -> str:
        return str(self) if self.path else f"{'https' if self.tls else 'http'}://{self}"


def _unix_socket(text: str, folder: Path) -> Endpoint:
    path = text.removeprefix("unix:").removeprefix("//")
    if not path:
        raise ValueError('name the socket, as in "unix:/run/app.sock"')
    return Endpoint(path=str(folder / path))


def parse_listen(value: object, folder: Path) -> Endpoint:
    text = str(value).strip()
    if text.startswith("unix:"):
        return _unix_socket(text, folder)
    address = re.fullmatch(r"(?:(\[[0-9A-Fa-f:.]+\]|[A-Za-z0-9_.-]*):)?([0-9]{1,5})", text)
    if not address or int(address[2]) > 65535:
        raise ValueError('write HOST:PORT, such as "127.0.0.1:8080" or "[::]:80", or "unix:PATH"')
    host = "127.0.0.1" if address[1] is None else address[1].strip("[]") or "0.0.0.0"
    return Endpoint(host, int(address[2]))


def _web_url(text: str) -> str:
    try:
        url = urlsplit(text)
        if url.scheme in ("http", "https") and url.hostname and url.port != 0:
            url.hostname.encode("idna")
            if not re.search(r"\s", text):
                return text
    except ValueError:
        pass
    raise ValueError('write a whole URL, such as "http://127.0.0.1:9000"')


def parse_server_url(value: object, folder: Path) -> Endpoint:
    text = as_text(value, "http://127.0.0.1:9000")
    if text.startswith("unix:"):
        return _unix_socket(text, folder)
    url = urlsplit(_web_url(text))
    if url.query or url.fragment or not re.fullmatch(r"[!-~]*", url.path):
        raise ValueError("give the scheme, host, port and an ASCII base path, with no query")
    if url.username or url.password:
        raise ValueError("leave out the credentials, and send them with set_headers")
    tls = url.scheme == "https"
    host = (url.hostname or "").encode("idna").decode()
    return Endpoint(host, url.port or (443 if tls else 80), tls=tls, base_path=url.path.rstrip("/"))


def _location(value: object, info: ValidationInfo) -> Location | None:
    text = as_text(value, "redis://127.0.0.1:6379/0")
    if not text:  # most likely a variable that was meant to name a Redis
        raise ValueError('it is empty; give the URL of a Redis, or write "memory"')
    if text in MEMORY_URLS:
        return None
    location = parse_location(text)
    for option in location.options.keys() & {"ssl_ca_certs", "ssl_certfile", "ssl_keyfile"}:
        location.options[option] = str(readable(as_file(location.options[option], info)))
    return location


Listen = Annotated[Endpoint, PlainValidator(lambda v, i: parse_listen(v, surroundings(i).folder))]
ServerUrl = Annotated[
    Endpoint, PlainValidator(lambda v, i: parse_server_url(v, surroundings(i).folder))
]
WebUrl = Annotated[str, from_text(_web_url, "https://example.com/path")]
StoreUrl = Annotated[Location | None, PlainValidator(_location)]
