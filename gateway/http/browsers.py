"""What a request says about the browser behind it, which any program could say too."""

import re
from string import punctuation
from typing import Final
from urllib.parse import quote

from gateway.http.request import RequestInfo

# Search crawlers and feed readers accept what a browser does, but say what they are.
_ROBOT: Final = re.compile(r"https?://|compatible[;)]|bot[/;-]|crawl|spider|feed|rss")
_LONGEST_AGENT: Final = 512
# Proxies in front have little room for a response's headers.
_LONGEST_RELOAD_URL: Final = 1024


def wants_page(request: RequestInfo) -> bool:
    return "application/xhtml+xml" in request.headers.get("Accept", "")


def is_person_loading_page(request: RequestInfo) -> bool:
    headers = request.headers
    if request.method not in ("GET", "POST") or not wants_page(request):
        return False
    if "Sec-Fetch-Mode" in headers:  # browsers send it only over HTTPS
        if headers["Sec-Fetch-Mode"] != "navigate":
            return False
    elif "atom+xml" in headers["Accept"] or "rss+xml" in headers["Accept"]:
        return False
    return not _ROBOT.search(headers.get("User-Agent", "")[:_LONGEST_AGENT].lower())


def is_from_own_page(request: RequestInfo) -> bool:
    return request.headers.get("Sec-Fetch-Site") == "same-origin"


def reload_field(request: RequestInfo) -> bytes:
    """Loads the same URL again. As a header, it needs no script and works with any page.

    Without a URL, a browser whose address has a #fragment would only scroll there. This one is
    relative, so it can lead to no other site.
    """
    url = f"?{request.query}" if "?" in request.target else f"./{request.path.rpartition('/')[2]}"
    url = quote(url, punctuation, errors="surrogateescape")
    if len(url) > _LONGEST_RELOAD_URL:
        return b"Refresh: 2\r\n"
    return f"Refresh: 2; url={url}\r\n".encode()


def uses_https(request: RequestInfo) -> bool:
    """The browser does, whatever a proxy between us uses."""
    if request.trusted and (proto := request.headers.get("X-Forwarded-Proto")):
        return proto.lower().startswith("https")
    return request.secure
