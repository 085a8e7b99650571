"""Finds the visitor in a line that begins with X-Forwarded-For, in place of the peer."""

from gateway.addresses import ADDRESSES, Networks


class ForwardedLists:
    def __init__(self, trusted: Networks) -> None:
        self._trusted = trusted
        self._lists = 0
        self._cut_short = 0  # those in which the visitor was not the first
        self._example = ""

    def visitor(self, text: str) -> str:
        """As the gateway would find it: the last address that is not a trusted proxy's."""
        hops = [address for hop in text.split(",") if (address := ADDRESSES[hop])]
        if not hops:
            return ""
        self._lists += 1
        while len(hops) > 1 and (not self._trusted or hops[-1] in self._trusted):
            hops.pop()
        if len(hops) > 1:
            self._cut_short += 1
            self._example = hops[-1].text
        return hops[-1].text

    def warnings(self, requests: int) -> list[str]:
        if self._lists and not self._trusted:
            return [
                f"{self._lists:,} lines begin with an X-Forwarded-For list, and counted by its"
                " first address. The gateway reads that header only from [server] trusted_proxies,"
                " so list your proxies there"
            ]
        if self._cut_short * 2 > requests:
            return [
                f"{self._cut_short:,} lines begin with an X-Forwarded-For list, and counted by an"
                f" address after its first, such as {self._example}. If those are your proxies,"
                " add them to [server] trusted_proxies"
            ]
        return []
