"""The tests on headers and cookies, for each value that an origin might take them to have."""

from collections.abc import Iterator, Sequence

from multidict import istr

from gateway.http.errors import ClientError
from gateway.http.fields import HOP_BY_HOP, is_forwarding
from gateway.http.parameters import cookie_values
from gateway.http.request import RequestInfo
from gateway.http.spelling import FIELD_NAMES
from gateway.rules.paths import NONE, Tests
from gateway.rules.patterns import ODD_HEADERS, Patterns

_COOKIE = istr("Cookie")
_MOST_VALUES = 16  # different ones, of one header or cookie
_UNCLEAR = (ODD_HEADERS, NONE)
_NOT_FORWARDED = (HOP_BY_HOP | {"expect"}) - {"transfer-encoding"}


class HeaderPatterns(Patterns):
    def __init__(self, numbers: Iterator[int], name: str, client_ip_header: str = "") -> None:
        """`name` is in lower case."""
        super().__init__(numbers)
        self._name = name
        self._key = istr(name)
        self._from_proxies = is_forwarding(name) or name == client_ip_header.lower()
        self._rewritten = self._from_proxies or name in _NOT_FORWARDED

    def results(self, request: RequestInfo) -> Sequence[Tests]:
        """One for each value that the origin might read. The first is for all that were sent."""
        lines = [request.host] if self._name == "host" else request.headers.getall(self._key, ())
        if not lines:
            return (self._when_absent(),)
        if len(lines) == 1 and not self._rewritten:
            return (self.passed[lines[0]],)
        # Of several lines, some frameworks take the first, some the last, and some join them.
        results = _results(self, [*lines, ", ".join(lines)])
        return [*results, self._as_forwarded(request, results[0])] if self._rewritten else results

    def _when_absent(self) -> Tests:
        return NONE

    def _as_forwarded(self, request: RequestInfo, as_sent: Tests) -> Tests:
        if not self._from_proxies:
            kept = request.wants_websocket and self._name in ("upgrade", "connection")
            return as_sent if kept else NONE
        if request.trusted:
            return as_sent
        ours = {
            "x-forwarded-for": request.peer.text,
            "x-forwarded-host": request.host,
            "x-forwarded-proto": "https" if request.secure else "http",
        }
        return self.passed[ours[self._name]] if self._name in ours else NONE


class AgentPatterns(HeaderPatterns):
    """They ignore letter case, and take a missing User-Agent for an empty one."""

    def __init__(self, numbers: Iterator[int]) -> None:
        super().__init__(numbers, "user-agent")
        self._normalise = str.lower

    def _when_absent(self) -> Tests:
        return self.passed[""]


class CookiePatterns(Patterns):
    def __init__(self, numbers: Iterator[int], name: str) -> None:
        super().__init__(numbers)
        self._name = FIELD_NAMES[name]

    def results(self, request: RequestInfo) -> Sequence[Tests]:
        lines = request.headers.getall(_COOKIE, None)
        try:
            values = cookie_values(lines, self._name) if lines else ()
        except ClientError:
            return _UNCLEAR
        return _results(self, values) if values else (NONE,)


def _results(patterns: Patterns, values: Sequence[str]) -> Sequence[Tests]:
    distinct = set(values)
    if len(distinct) > _MOST_VALUES or not patterns.can_search(sum(map(len, distinct))):
        return _UNCLEAR
    results = {patterns.passed[value] for value in distinct}
    return [NONE.union(*results), *results] if len(results) > 1 else [*results]
