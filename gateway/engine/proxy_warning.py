"""Warns of a peer that looks like the operator's own proxy, and is not trusted."""

from ipaddress import ip_network

import structlog

from gateway.config.values import PRIVATE_NETWORKS
from gateway.engine.addresses import Address, Networks

# No visitor from the internet has one of these, so none can cause the warning. Beyond "private":
# RFC 6598's shared range, which EKS and Tailscale use, and the link-local ones.
_INTERNAL = [*PRIVATE_NETWORKS, *map(ip_network, ("100.64.0.0/10", "169.254.0.0/16", "fe80::/10"))]

log = structlog.get_logger()


class ProxyWarning:
    """Once for each range, so that a local test does not use up the balancer's warning."""

    def __init__(self) -> None:
        self._ranges = list(_INTERNAL)
        self._unwarned = Networks([self._ranges])

    def header_ignored(self, peer: Address) -> None:
        if peer not in self._unwarned:
            return
        network = next(network for network in self._ranges if peer in Networks([[network]]))
        self._ranges.remove(network)
        self._unwarned = Networks([self._ranges])
        log.warning(
            "forwarding_header_ignored",
            peer=peer.text,
            fix=f'if this is your proxy, add it or its range "{network}" to [server]'
            " trusted_proxies; until then all its clients share one address",
        )
