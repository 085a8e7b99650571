"""Runs logged requests through the real limiter and store, and sums up who would be refused."""

from collections import Counter
from collections.abc import Iterable
from typing import Any, Final

from multidict import CIMultiDict, CIMultiDictProxy

from gateway.addresses import ADDRESSES, Address, Networks, span_of
from gateway.config.limits import Limit
from gateway.config.loading import Config
from gateway.config.sources import LLM
from gateway.config.values import PRIVATE_NETWORKS
from gateway.http.request import NO_HEADERS, Headers, describe_request
from gateway.limiter.decision import Decision
from gateway.limiter.offline import OfflineLimiter
from gateway.rules.routes import FORBIDDEN, NO_ROUTE
from gateway.simulation import coverage
from gateway.simulation.findings import Findings
from gateway.simulation.formats import FORWARDED_FOR, Entry, LineReader
from policies.model import Overloaded

_SWEEP_EVERY: Final = 4096
_PRIVATE: Final = Networks(map(span_of, PRIVATE_NETWORKS))
# A balancer is in a log from its start, and may have an address in each of a few zones.
_FIRST_ADDRESSES: Final = 1000
_BALANCERS: Final = 4
_NEARLY_ALL: Final = 0.9


def _findings_for(limit: Limit) -> Findings:
    """A request tells nothing of the burst if it was not charged, or its cost was in its body."""
    if limit.count_status:
        return Findings(limit.count_status)
    return Findings(frozenset() if limit.cost_from == LLM else None)


class Replay:
    def __init__(self, config: Config) -> None:
        settings = config.settings
        self._settings = settings
        self._limits = settings.limits
        self._trusted = settings.server.trusted_proxies
        self._forwarding_header = settings.server.client_ip_header.lower()
        self._now = 0
        self._limiter = OfflineLimiter(config, lambda: self._now)
        self._findings = {name: _findings_for(limit) for name, limit in self._limits.items()}
        self._requests = self._refused = self._denied = self._unrouted = 0
        self._addresses: dict[str, int] = {}
        self._logged = coverage.Logged()
        self.reader = LineReader(coverage.headers_needed(settings), self._trusted)

    def run(self, entries: Iterable[Entry]) -> None:
        for entry in entries:
            self._now = max(self._now, entry.time)
            self._replay(entry)
            self._requests += 1
            if self._requests % _SWEEP_EVERY == 0:
                self._limiter.memory.sweep(1 / 32)

    def _replay(self, entry: Entry) -> None:
        peer, status, logged_headers, client = entry.peer, entry.status, entry.headers, entry.client
        self._logged.note(entry)
        trusted = FORWARDED_FOR in logged_headers or self._forwarding_header in logged_headers
        trusted = trusted and peer in self._trusted
        headers = self._headers(logged_headers) if logged_headers else NO_HEADERS
        # A tier that the file being tried states wins over the logged one.
        admission = self._limiter.admit(
            describe_request(entry.method, entry.target, entry.host, headers, peer, trusted),
            self._limiter.authenticator.client(client[0], client[1]) if client else None,
        )
        decision = admission.decision
        error, verdict = decision.error, decision.verdict
        if error and error.error == "overloaded":
            raise Overloaded(error.message)
        self._count_address(decision.caller.address)
        if error or not verdict.allowed:
            status = error.status if error else 429
        self._record(decision, status)
        admission.release()
        admission.finish(status, sent=verdict.allowed and not error)

    def _record(self, decision: Decision, status: int) -> None:
        verdict, error = decision.verdict, decision.error
        banned_by = error.limit if error and error.error == "banned" else ""
        if banned_by or not verdict.allowed:
            self._refused += 1
        elif error is FORBIDDEN:
            self._refused += 1
            self._denied += 1
        elif error is NO_ROUTE:
            self._unrouted += 1
        # A request that `max_wait` let pass has no waits.
        waits, subjects = verdict.waits, verdict.subjects
        for at, met in enumerate(decision.limits.met if subjects else ()):
            rule, subject = met.rule, subjects[at]
            findings = self._findings[rule.limit]
            findings.count(rule, met.cost, subject, self._now, status)
            if waits and waits[at]:
                findings.refused[subject] += 1
        if banned_by:
            findings = self._findings[banned_by]
            subject = self._limiter.router.extractors[banned_by].subject(decision.caller)
            findings.banned.add(subject)
            if not verdict.subjects:  # it met the ban, and so no limit
                findings.requests += 1
                findings.refused[subject] += 1

    def _headers(self, logged: dict[str, str]) -> Headers:
        sent = CIMultiDict({name: value for name, value in logged.items() if value})
        if FORWARDED_FOR in sent:  # few logs have another header that names the visitor
            sent.setdefault(self._forwarding_header, sent[FORWARDED_FOR])
        return CIMultiDictProxy(sent)

    def _count_address(self, address: Address) -> None:
        count = self._addresses.get(address.text, 0)
        if count or len(self._addresses) < _FIRST_ADDRESSES:
            self._addresses[address.text] = count + 1

    def summary(self) -> dict[str, Any]:
        return {
            "requests": self._requests,
            "refused": self._refused,
            "denied": self._denied,
            "warnings": self.reader.forwarded.warnings(self._requests) or self._balancer_warnings(),
            "cannot_evaluate": self._left_out(),
            "limits": {
                name: self._findings[name].summary()
                | {"shadow": limit.shadow, "cannot_evaluate": self._logged.blind_spots(limit)}
                for name, limit in self._limits.items()
            },
        }

    def _left_out(self) -> list[str]:
        """What the figures lack, apart from each limit's own blind spots."""
        notes = [
            f"upstream {name}: its queue is not replayed, so no wait or 503 there is counted"
            for name, upstream in self._settings.upstreams.items()
            if upstream.queue
        ]
        for index, route in enumerate(self._settings.routes):
            notes += [f"routes[{index}]: {spot}" for spot in self._logged.route_blind_spots(route)]
        if self._unrouted:
            notes.append(f"{self._unrouted:,} requests match no route; their 404 is not a refusal")
        return notes

    def _balancer_warnings(self) -> list[str]:
        busiest = {
            address: count
            for text, count in Counter(self._addresses).most_common(_BALANCERS)
            if (address := ADDRESSES[text]) and address in _PRIVATE
        }
        share = sum(busiest.values()) / (self._requests or 1)
        if share < _NEARLY_ALL:
            return []
        fix = "log X-Forwarded-For, as nginx's `main` format does"
        if not all(address in self._trusted for address in busiest):
            fix = f"add it to [server] trusted_proxies, and {fix}"
        return [
            f"{share:.0%} of the requests come from the private address"
            f" {' or '.join(address.text for address in busiest)}. If that is a load balancer, all"
            f" its visitors counted as one: {fix}"
        ]
