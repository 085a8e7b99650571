"""What the gateway's own calls share: those to a key set, a key lookup and a webhook."""

import contextlib
from ipaddress import ip_address, ip_network
from urllib.parse import quote, urlsplit
from urllib.request import getproxies_environment

import aiohttp
from yarl import URL

_KEPT_IN_URLS = "%/?:@!$&'()*+,;="
_NEVER_PROXIED = ("localhost", "127.0.0.0/8", "::1")


def open_session(timeout: float) -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        timeout=aiohttp.ClientTimeout(total=timeout),
        cookie_jar=aiohttp.DummyCookieJar(),
        # Shorter than servers keep theirs, since a POST on a closing one is not retried.
        connector=aiohttp.TCPConnector(keepalive_timeout=1),
    )


def as_written(url: str) -> URL:
    """yarl would undo escapes such as %2F, and so break a signed URL."""
    parts = urlsplit(url)
    return URL.build(
        scheme=parts.scheme,
        authority=URL(url).raw_authority,
        path=quote(parts.path, _KEPT_IN_URLS),
        query_string=quote(parts.query, _KEPT_IN_URLS),
        encoded=True,
    )


def proxy_for(url: URL) -> str | None:
    """By HTTPS_PROXY and NO_PROXY.

    aiohttp's `trust_env` would also send passwords from ~/.netrc, and knows no ranges in NO_PROXY.
    """
    variables = getproxies_environment()
    proxy = variables.get("https", "").strip()
    exceptions = [*_NEVER_PROXIED, *variables.get("no", "").lower().replace(",", " ").split()]
    if not proxy or url.scheme != "https" or any(_covers(each, url) for each in exceptions):
        return None
    return proxy if "://" in proxy else f"http://{proxy}"


def _covers(entry: str, url: URL) -> bool:
    host = (url.raw_host or "").rstrip(".")
    with contextlib.suppress(ValueError):
        return ip_address(host) in ip_network(entry.strip("[]"), strict=False)
    domain = entry.removesuffix(f":{url.port}").lstrip("*").strip(".[]")
    return entry == "*" or f".{host}".endswith(f".{domain}")
