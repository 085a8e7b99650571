"""The one way to decide a request: for the proxy, `explain` and `simulate` alike."""

import asyncio
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import structlog

from gateway.config.loading import Config
from gateway.config.values import LLM
from gateway.http.body import MAX_BODY, NO_BODY, Body
from gateway.http.errors import INTERNAL, HttpError
from gateway.http.request import RequestInfo
from gateway.identity.authenticator import Authenticator
from gateway.identity.caller import Client
from gateway.identity.proxies import Proxies
from gateway.limiter.bans import Bans
from gateway.limiter.decision import Decision, Sender
from gateway.limiter.holds import Check, Holds, holding_limit
from gateway.limiter.lookup_reservation import LookupReservation
from gateway.limiter.prices import PriceList
from gateway.limiter.reservations import Reservation
from gateway.rules.limit_set import LimitSet
from gateway.rules.router import Router
from gateway.rules.routes import NO_MATCH
from gateway.rules.sources import SeveralSubjects
from policies.background import spawn
from policies.batching import soon
from policies.changes.copy import Changes
from policies.model import StoreError, Verdict
from policies.stores import LimitStore
from policies.stores.memory import MemoryStore

# A larger body is parsed in a thread, so that it does not hold up other requests.
_LARGE_BODY = 64 * 1024
# A shadow limit holds no request up: it does without a body that takes longer.
_SHADOW_PATIENCE = 0.1
_PARSER = ThreadPoolExecutor(1, "body-parser")

log = structlog.get_logger()


class Limiter:
    _may_wait = True

    def __init__(
        self,
        config: Config,
        store: LimitStore,
        previous: "Limiter | None" = None,
        changes: Changes | None = None,
    ) -> None:
        """What `previous` has learnt about keys and proxies is kept across a reload."""
        self.config = config
        self.settings = config.settings
        self.store = store
        self._check_store: Check = store.check
        self.changes = changes or Changes()
        self.router = Router(config, self.changes)
        self.authenticator: Authenticator = Authenticator(
            config, previous.authenticator if previous else None
        )
        for provider in self.authenticator.providers:
            provider.on_named = self._note_tier
        self._proxies: Proxies = Proxies(
            config.settings.server, previous._proxies if previous else None
        )
        self.bans: Bans = Bans(
            config.settings,
            self.router,
            self.authenticator,
            self.changes,
            previous.bans if previous else None,
        )
        self.holds: Holds = previous.holds if previous else Holds(store)
        self.holds.ban_on = self.bans.refusal
        self._body_sources = config.settings.body_sources
        self._meters_llm = any(each.cost_from == LLM for each in config.settings.limits.values())
        self._prices = PriceList(config.settings.prices)

    def check(
        self,
        request: RequestInfo,
        then: Callable[[Decision], None],
        client: Client | None = None,
        sender: Sender | None = None,
    ) -> Decision:
        """Identify, route and admit the request. Calls `then` once, when it is decided.

        `client` is for a request whose client is known from elsewhere, such as a log. Without a
        `sender`, the request counts as having no body.
        """
        decision = Decision(request, self.store, then, client, sender)
        if self._may_wait:
            soon(self._identify, decision)
        else:
            self._identify(decision)
        return decision

    def _identify(self, decision: Decision) -> None:
        try:
            if lines := decision.request.headers.getall(self._proxies.header, None):
                decision.address = self._proxies.client_address(decision.request, lines)
            self.authenticator.identify(decision)
            if decision.unresolved and self._may_wait and not self._is_banned(decision):
                reservation = LookupReservation(self.store, self.router, decision)
                keys = reservation.resolve_keys(self.authenticator)
                self._admit_after(keys, decision, reservation.check)
            else:
                self._admit(decision, self._check_store)
        except Exception:
            log.exception("request_failed")
            decision.conclude(INTERNAL)

    def undecided(self, request: RequestInfo) -> Decision:
        """For the record of a request that is answered before any limit."""
        decision = Decision(request, self.store, lambda _: None)
        if lines := request.headers.getall(self._proxies.header, None):
            decision.address = self._proxies.client_address(request, lines)
        return decision

    def _note_tier(self, client: Client) -> None:
        """So that `usage` on another gateway knows it too."""
        if ledger := self.store.ledger:
            ledger.note_tier(client.subject, client.tier)

    def _is_banned(self, decision: Decision) -> bool:
        return bool(self.changes.ban_count and self.bans.refusal(decision))

    def _ban_if_refused(self, decision: Decision) -> None:
        if any(decision.verdict.waits):
            decision.error = self.bans.on_refusal(decision, decision.verdict) or decision.error

    def _admit(self, decision: Decision, check: Check) -> None:
        if self.changes.ban_count and (ban := self.bans.refusal(decision)):
            decision.conclude(ban)
            return
        limits: LimitSet | None = decision.route.limits
        # After a body is read, the route stands unless a condition was waiting for that body.
        if decision.route is NO_MATCH or decision.route.untested:
            decision.route, limits = self.router.route(decision)
        if limits is None:
            self._read_body(decision, check)
            return
        try:
            try:
                subjects = limits.subjects(decision)
            except SeveralSubjects:
                limits, subjects = limits.for_each_subject(decision)
            if limits.metered and not decision.error:
                decision.reservation = Reservation(limits.metered, decision, self._prices)
                limits = limits.with_plan(decision.reservation.plan)
                check = decision.reservation.around(check)
        except HttpError as error:
            decision.error, limits = error.reply, limits.on_error
            subjects = limits.subjects(decision)
        decision.limits = limits
        if decision.route.reads_body and decision.body:
            decision.body.drop_document()
        if limits.bans:
            decision.intercept(self._ban_if_refused)
        if limits.holding:
            self._hold(decision, subjects, check)
        else:
            check(limits.plan, subjects, decision.conclude)

    def _hold(self, decision: Decision, subjects: tuple[str, ...], check: Check) -> None:
        sender = decision.sender
        self.holds.admit(decision, subjects, sender.has_left if sender else bool, check)

    def _read_body(self, decision: Decision, check: Check) -> None:
        route, sender = decision.route, decision.sender
        then = partial(self._parse_body, decision, check)
        if not sender:
            then(NO_BODY)
            return
        max_size = MAX_BODY if route.max_body is None else min(route.max_body, MAX_BODY)
        timeout = _SHADOW_PATIENCE if route.shadows_only else self.settings.server.stall_timeout
        sender.read_body(max_size, timeout, then)

    def _parse_body(self, decision: Decision, check: Check, body: Body) -> None:
        decision.body = body
        if len(body.data) > _LARGE_BODY and self._may_wait:
            parsing = _PARSER.submit(body.prepare, self._body_sources, self._meters_llm)
            self._admit_after(asyncio.wrap_future(parsing), decision, check)
        else:
            self._admit(decision, check)

    def _admit_after(self, work: Awaitable[None], decision: Decision, check: Check) -> None:
        """For the rare waits that need a task."""

        async def run() -> None:
            try:
                await work
                decision.unresolved = ()
                self._admit(decision, check)
            except StoreError as error:
                decision.conclude(error)
            except Exception:
                log.exception("request_failed")
                decision.conclude(INTERNAL)

        spawn(run())


class _GivenBody:
    def __init__(self, body: Body) -> None:
        self._body = body

    def read_body(self, max_size: int, timeout: float, then: Callable[[Body], None]) -> None:
        then(self._body)

    def has_left(self) -> bool:
        return False


class OfflineLimiter(Limiter):
    """Decides at once, in memory. A key that only a provider could vouch for counts as none."""

    _may_wait = False

    def __init__(self, config: Config, store: MemoryStore | None = None) -> None:
        store = store or MemoryStore()
        super().__init__(config, store, changes=Changes(store.clock))
        self._check_store = lambda plan, subjects, then: then(store.outcome(plan, subjects))

    def decide(
        self, request: RequestInfo, client: Client | None = None, body: bytes = b""
    ) -> Decision:
        """`request` must state the length of any `body`."""
        sender = _GivenBody(Body(body, request.headers)) if body else None
        return self.check(request, lambda _: None, client, sender)

    def _hold(self, decision: Decision, subjects: tuple[str, ...], check: Check) -> None:
        """A request that would be held passes now, and leaves a debt that later ones wait for."""

        def conclude(outcome: Verdict | StoreError) -> None:
            if isinstance(outcome, Verdict) and holding_limit(decision, outcome) is not None:
                self.store.settle(outcome, [cost for _, cost in outcome.plan.charges])
                outcome = Verdict(outcome.plan, subjects, True, at=outcome.at)
            decision.conclude(outcome)

        check(decision.limits.plan, subjects, conclude)
