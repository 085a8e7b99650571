"""The address of the client behind trusted proxies."""

import re
from collections.abc import Iterator
from ipaddress import ip_network

import structlog
from multidict import istr

from gateway.addresses import ADDRESSES, Address, Networks, span_of, without_port
from gateway.config.schema import Server
from gateway.config.values import PRIVATE_NETWORKS
from gateway.http.request import RequestInfo
from policies.cache import BoundedCache

# Far more proxies than any request passes.
_MAX_HOPS = 32
# No visitor from the internet has one of these, so none can cause the warning. Beyond "private":
# RFC 6598's shared range, which EKS and Tailscale use, and the link-local ones.
INTERNAL_NETWORKS = [
    *PRIVATE_NETWORKS,
    *map(ip_network, ("100.64.0.0/10", "169.254.0.0/16", "fe80::/10")),
]

# Forwarded is split from the right, on its reversed text, so that a quote that the client
# left open cannot swallow what our own proxies appended. It swallows the rest, which is the
# client's own: looking for its end again from each further quote would take quadratic time.
_ELEMENT_REVERSED = re.compile(r'(?:"(?:[^"]|"(?=\\))*+"?|[^",])++')
_PAIR = re.compile(r'(?:^|;)\s*+(\w++)=("(?:\\.|[^"\\])*+"|[^;]*+)')

log = structlog.get_logger()


class Proxies:
    def __init__(self, settings: Server, previous: "Proxies | None" = None) -> None:
        self.header = istr(settings.client_ip_header)
        self._style = settings.client_ip_header.lower()
        self._trusted = settings.trusted_proxies
        self._clients = BoundedCache(16_384, self._read)
        self._warning: _UntrustedWarning = previous._warning if previous else _UntrustedWarning()

    def client_address(self, request: RequestInfo, lines: list[str]) -> Address:
        """`lines` are those of the forwarding header."""
        if request.trusted:
            return self._clients[",".join(lines)] or request.peer
        self._warning.check(request.peer)
        return request.peer

    def _read(self, text: str) -> Address | None:
        """The rightmost address that is not a trusted proxy. Anyone can forge the rest."""
        client = None
        hops = self._hops_from_right(text)
        for hop in hops:
            if not (address := ADDRESSES[hop]):
                if hop.strip():
                    break
            elif (client := address) not in self._trusted:
                if next(hops, None):  # it may be a further proxy
                    self._warning.check(client)
                break
        return client

    def _hops_from_right(self, text: str) -> Iterator[str]:
        if self._style == "forwarded":
            return _forwarded_hops(text)
        hops = reversed(text.rsplit(",", _MAX_HOPS))
        return map(without_port, hops) if self._style == "cloudfront-viewer-address" else hops


def _forwarded_hops(text: str) -> Iterator[str]:
    for element, _ in zip(_ELEMENT_REVERSED.finditer(text[::-1]), range(_MAX_HOPS), strict=False):
        pairs = {name.lower(): value for name, value in _PAIR.findall(element[0][::-1])}
        yield pairs.get("for", "unknown").strip().strip('"')


class _UntrustedWarning:
    """Warns of an untrusted peer that looks like the operator's own proxy.

    Once for each range, so that a local test does not use up the balancer's warning.
    """

    def __init__(self) -> None:
        self._ranges = list(INTERNAL_NETWORKS)
        self._unwarned = Networks(map(span_of, self._ranges))

    def check(self, peer: Address) -> None:
        if peer not in self._unwarned:
            return
        network = next(each for each in self._ranges if peer in Networks([span_of(each)]))
        self._ranges.remove(network)
        self._unwarned = Networks(map(span_of, self._ranges))
        log.warning(
            "forwarding_header_ignored",
            peer=peer.text,
            fix=f'if this is your proxy, add it or its range "{network}" to [server]'
            " trusted_proxies; until then all its clients share one address",
        )
