"""Requests from numbered callers, each with a key and an address."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from ipaddress import IPv4Address

CALLERS = 1_000

_FIRST_ADDRESS = IPv4Address("10.0.0.1")

BROWSER_HEADERS = {
    "User-Agent": "Mozilla/5.0 (X11; Linux x86_64) AppleWebKit/537.36 (KHTML, like Gecko)"
    " Chrome/130.0.0.0 Safari/537.36",
    "Accept": "text/html,application/xhtml+xml,application/xml;q=0.9,image/avif,*/*;q=0.8",
    "Accept-Encoding": "gzip, deflate, br, zstd",
    "Accept-Language": "en-GB,en;q=0.9",
    "Cache-Control": "max-age=0",
    "Referer": "https://app.example.com/projects/42/overview",
    "Sec-CH-UA": '"Chromium";v="130", "Not?A_Brand";v="99"',
    "Sec-CH-UA-Mobile": "?0",
    "Sec-CH-UA-Platform": '"Linux"',
    "Sec-Fetch-Dest": "document",
    "Sec-Fetch-Mode": "navigate",
    "Sec-Fetch-Site": "same-origin",
    "Sec-Fetch-User": "?1",
    "Upgrade-Insecure-Requests": "1",
    "Cookie": "; ".join(f"cookie{n}={'c' * 80}" for n in range(8)),
}

# With Host, the key and the address, an API client's twelve fields from behind a load balancer.
API_HEADERS = {
    "User-Agent": "acme-sdk/4.12.0 (Python 3.12.4; Linux x86_64) httpx/0.27.2",
    "Accept": "application/json",
    "Accept-Encoding": "gzip, deflate, br",
    "Accept-Language": "en-GB,en;q=0.9",
    "Connection": "keep-alive",
    "X-Forwarded-Proto": "https",
    "X-Request-Id": "7f3c9a52-1b6e-4d08-9c41-5e2a8d7b60f3",
    "Traceparent": "00-5d1e7c20a94b4f63b8e2c6a1d09f3b74-2c8e41a7f05b9d36-01",
    "Cookie": "session=3b9d6f0c8a714e25b7c1d4e9f2a05863; region=eu-west",
}


def key(caller: int) -> str:
    return f"bench-key-{caller:022}"


def address(caller: int) -> str:
    return str(_FIRST_ADDRESS + caller)


def identity(caller: int) -> dict[str, str]:
    """The address is a header, as behind a load balancer: all traffic is really from loopback."""
    return {"X-Forwarded-For": address(caller), "X-API-Key": key(caller)}


@dataclass(frozen=True)
class Traffic:
    """In the folder, the suffix and the body, CALLER stands for the caller's number."""

    callers: int = CALLERS
    identity: Callable[[int], Mapping[str, str]] = identity
    folder: str = "/api/items"
    suffix: str = ""
    headers: Mapping[str, str] = field(default_factory=dict)
    body: str = ""
    connections: int = 64
    urls: int = CALLERS
    asks: bool = False  # whether it may pass, as nginx's auth_request does

    def request(self, number: int) -> str:
        caller = number % self.callers
        fields = {"Host": "bench", **self.identity(caller), **self.headers}
        if body := self.body.replace("CALLER", str(caller)):
            fields["Content-Length"] = str(len(body))
        method = "POST" if self.body else "GET"
        target = f"{self.folder}/{number % self.urls}{self.suffix}".replace("CALLER", str(caller))
        if self.asks:
            described = {"Method": method, "Uri": target, "Host": fields["Host"]}
            fields |= {f"X-Forwarded-{name}": value for name, value in described.items()}
            target = "/"
        head = "".join(f"{name}: {value}\r\n" for name, value in fields.items())
        return f"{method} {target} HTTP/1.1\r\n{head}\r\n{body}"


REALISTIC = Traffic(
    folder="/api/v2/projects", suffix="/items?limit=50", headers=API_HEADERS, urls=40_000
)
