"""One request's way through the limits: identify, match, charge, wait and settle.

It is the same for the proxy, `[decide]`, `explain` and `simulate`. Each step hands on a value that
later steps only read: a Caller, a Match, a Decision and an Outcome. Only the Admission changes.
"""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Protocol

import structlog

from gateway.addresses import Address
from gateway.http.body import MAX_BODY, Body
from gateway.http.errors import INTERNAL, STORE_DOWN, ErrorReply, HttpError
from gateway.http.request import RequestInfo
from gateway.identity.caller import Caller, Client
from gateway.limiter.decision import UNCHECKED, Decision, Outcome
from gateway.limiter.limiter import Limiter
from gateway.limiter.lookup_reservation import LookupReservation
from gateway.limiter.parsing import parse_in_turn
from gateway.limiter.reservations import Reservation
from gateway.limiter.settlement import settle
from gateway.limiter.waits import LEFT, Waits
from gateway.metering.meter import Meter
from gateway.rules.extractor import SeveralSubjects
from gateway.rules.limit_set import NO_LIMITS, LimitSet
from gateway.rules.parts import PartValues
from gateway.rules.routes import NO_MATCH, RouteMatch
from policies import receipts
from policies.background import spawn
from policies.batching import soon
from policies.model import SECOND, Overloaded, StoreError, Verdict
from policies.stores import OnVerdict
from policies.waiting.queue import Permit, Queue

# A larger body is parsed in a thread, so that it does not hold up other requests, and is not read
# at all for an address that is over its limits. A smaller one costs less than either precaution.
_LARGE_BODY = 16 * 1024
# A shadow limit holds no request up: it does without a body that takes longer.
_SHADOW_PATIENCE = 0.1

log = structlog.get_logger()


class Sender(Protocol):
    """Whoever handles the request."""

    def read_body(
        self, address: Address, max_size: int, timeout: float, then: Callable[[Body], None]
    ) -> None: ...

    def has_left(self) -> bool: ...

    def on_decision(self, decision: Decision) -> None: ...


class Admission:
    def __init__(
        self, limiter: Limiter, request: RequestInfo, sender: Sender, request_id: str = ""
    ) -> None:
        self._limiter = limiter
        self._request = request
        self._sender: Sender | None = sender  # until it ends, as the sender holds us too
        self._request_id = request_id
        self._caller: Caller | None = None
        self._route: RouteMatch = NO_MATCH
        self._limits: LimitSet = NO_LIMITS
        self._subjects: tuple[str, ...] = ()
        self._parts: PartValues | None = None
        self._error: ErrorReply | None = None  # the answer, if the limits let it pass
        # What is paid ahead
        self._lookup: LookupReservation | None = None
        self._reservation: Reservation | None = None
        self._parsing: asyncio.Task[None] | None = None
        self._waits: Waits | None = None
        self._decision: Decision | None = None

    def start(self) -> None:
        """The sender's `on_decision` is called once, later."""
        soon(Admission.identify, self)

    # Identify

    def identify(self, client: Client | None = None) -> None:
        limiter = self._limiter
        try:
            self._caller = caller = limiter.identify(self._request, client)
            if caller.unresolved and not limiter.bans.refusal(caller):
                self._ask_about_keys(caller)
            else:
                self._match(caller)
        except Exception:
            self._fail()

    def _ask_about_keys(self, caller: Caller) -> None:
        self._lookup = lookup = LookupReservation(self._limiter.store, self._limiter.router)
        self._match_after(lookup.resolve_keys(self._limiter.authenticator, caller))

    def _match_after(self, work: Awaitable[Caller]) -> None:
        """For the rare waits that need a task."""

        async def run() -> None:
            try:
                self._match(await work)
            except StoreError as error:
                self._conclude(error)
            except Exception:
                self._fail()

        spawn(run())

    # Match

    def _match(self, caller: Caller) -> None:
        self._caller, limiter = caller, self._limiter
        if ban := limiter.bans.refusal(caller):
            self._decide(UNCHECKED, ban)
            return
        match = limiter.router.route(caller)
        self._route = match.route
        if match.limits is None:
            self._check_address(caller)
        else:
            self._error = match.error
            self._plan(caller, match.limits)

    def _check_address(self, caller: Caller) -> None:
        """A large body is read only if the limits on the address have room."""
        limits, length = self._route.limits.before_body, self._request.body_length
        small = length is not None and length <= _LARGE_BODY
        paid = self._lookup is not None and self._lookup.stands
        if small or paid or not limits.met or self._limiter.body_may_exempt:
            self._read_body(caller)
        else:
            then = partial(self._address_checked, caller, limits)
            self._limiter.store.check(limits.plan, limits.subjects(caller), then)

    def _address_checked(
        self, caller: Caller, limits: LimitSet, outcome: Verdict | StoreError
    ) -> None:
        if not (isinstance(outcome, Verdict) and outcome.allowed):
            self._limits = limits
            self._conclude(outcome)
            return
        try:
            receipts.cancel(self._limiter.store, outcome)  # the whole plan is charged later
            self._read_body(caller)
        except Exception:
            self._fail()

    def _read_body(self, caller: Caller) -> None:
        assert self._sender
        route, stall_timeout = self._route, self._limiter.settings.server.stall_timeout
        max_size = MAX_BODY if route.max_body is None else min(route.max_body, MAX_BODY)
        timeout = _SHADOW_PATIENCE if route.shadows_only else stall_timeout
        self._sender.read_body(caller.address, max_size, timeout, partial(self._parse_body, caller))

    def _parse_body(self, caller: Caller, body: Body) -> None:
        if len(body.data) > _LARGE_BODY:
            parse = partial(body.prepare, self._limiter.body_sources, self._limiter.meters_llm)
            self._parsing = asyncio.create_task(parse_in_turn(caller.address.subject, parse))
            self._parsing.add_done_callback(partial(self._parsed, caller, body))
            return
        try:
            self._match(caller.with_body(body))
        except Exception:
            self._fail()

    def _parsed(self, caller: Caller, body: Body, parsing: asyncio.Task[None]) -> None:
        self._parsing = None
        try:
            if parsing.cancelled():
                self._conclude(LEFT)
            else:
                parsing.result()
                self._match(caller.with_body(body))
        except Exception:
            self._fail()

    # Charge

    def _plan(self, caller: Caller, limits: LimitSet) -> None:
        try:
            try:
                subjects = limits.subjects(caller)
            except SeveralSubjects:
                limits, subjects = limits.for_each_subject(caller)
            if limits.metered and not self._error:
                prices, cache_use = self._limiter.prices, self._limiter.state.cache_use
                self._reservation = Reservation(limits.metered, caller, prices, cache_use)
        except HttpError as error:
            self._error, limits = error.reply, limits.on_error
            subjects = limits.subjects(caller)
        self._limits, self._subjects = limits, subjects
        if limits.breakdowns:  # now, since the body is not kept
            self._parts = limits.parts(caller)
        if self._route.reads_body and caller.body:
            caller.body.drop_document()
        if limits.holds:
            self._hold(caller)
        else:
            self._ask(self._conclude)

    def _ask(self, then: OnVerdict) -> None:
        """Check the plan with the store, allowing for what is paid ahead."""
        plan, subjects = self._limits.plan, self._subjects
        if self._reservation or self._lookup:
            if self._reservation:
                plan, subjects = self._reservation.with_companions(subjects)
            if self._lookup:
                plan = self._lookup.before_check(plan)
            then = partial(self._answered, then)
        self._limiter.store.check(plan, subjects, then)

    def _answered(self, then: OnVerdict, outcome: Verdict | StoreError) -> None:
        if self._lookup and isinstance(outcome, Verdict):
            outcome = self._lookup.after_check(outcome)
        if self._reservation and isinstance(outcome, Verdict):
            outcome = self._reservation.without_companions(outcome)
        then(outcome)

    # Wait

    def _waits_of(self, caller: Caller) -> Waits:
        assert self._sender
        if not self._waits:
            self._waits = Waits(self._limiter, caller, self._route, self._sender.has_left)
        return self._waits

    def _hold(self, caller: Caller) -> None:
        plan = self._reservation.plan if self._reservation else self._limits.plan
        waits = self._waits_of(caller)
        waits.hold(plan, self._subjects, self._limits.max_waits, self._ask, self._held)

    def _held(self, outcome: Verdict | StoreError | ErrorReply, only: int | None) -> None:
        if only is not None:  # no other limit has refused it, so none is reported
            self._limits, self._parts = self._limits.alone(only), None
        self._conclude(outcome)

    def take_turn(
        self, queue: Queue, then: Callable[[Permit | ErrorReply], None], resuming: bool = False
    ) -> None:
        """Wait in an upstream's queue, once it is decided."""
        assert self._caller
        self._waits_of(self._caller).queue(queue, then, resuming)

    def withdraw(self) -> None:
        """Its client has left. Any wait ends with an error, now or once the store has answered."""
        if self._parsing:
            self._parsing.cancel()
        if self._waits:
            self._waits.may_wait()  # which ends the wait, as the answer is now no

    # Decide

    def _conclude(self, outcome: Verdict | StoreError | ErrorReply) -> None:
        if isinstance(outcome, Verdict):
            error = self._error if outcome.allowed else None
            if self._limits.bans and any(outcome.waits):
                error = self._ban(outcome) or error
            self._decide(outcome, error)
        elif isinstance(outcome, Overloaded):
            self._decide(UNCHECKED, ErrorReply(503, "overloaded", str(outcome), SECOND))
        else:
            self._decide(UNCHECKED, STORE_DOWN if isinstance(outcome, StoreError) else outcome)

    def _ban(self, verdict: Verdict) -> ErrorReply | None:
        assert self._caller
        try:
            return self._limiter.bans.on_refusal(self._caller, verdict)
        except Exception:  # the sender is waiting all the same
            log.exception("request_failed")
            return None

    def _fail(self) -> None:
        log.exception("request_failed")
        if not self._decision:
            self._decide(UNCHECKED, INTERNAL)

    def _decide(self, verdict: Verdict, error: ErrorReply | None) -> None:
        caller = self._caller or Caller(self._request, self._request.peer)
        self._decision = decision = Decision(
            caller,
            self._route,
            self._limits,
            verdict,
            error,
            self._reservation,
            self._request_id,
            self._parts,
        )
        if self._sender:
            self._sender.on_decision(decision)

    # Settle

    @property
    def holds_slots(self) -> bool:
        verdict = self._decision.verdict if self._decision else UNCHECKED
        return verdict.allowed and len(verdict.plan.slots) > 0

    def release(self, then: Callable[[], None] | None = None) -> bool:
        """Free the request's slots, before `finish`.

        True means that the fleet has yet to see them as free. `then` is called when it does.
        """
        if self._decision and self.holds_slots:
            return self._limiter.store.release(self._decision.verdict, then)
        return False

    def finish(
        self,
        status: int,
        sent: bool,
        error: str = "",
        upstream: str = "",
        meter: Meter | None = None,
    ) -> Outcome:
        """Call it once, however the request ends.

        `sent` says whether any of it reached an upstream, and `meter` has followed the response.
        """
        decision = self._decision or self._limiter.undecided(self._request)
        waits, self._waits, self._sender = self._waits, None, None
        outcome = Outcome(decision, status, error, upstream)
        if not sent or decision.limits.settles:
            outcome = settle(self._limiter.store, outcome, sent, meter)
        if waits:
            waits.finish(decision.verdict is not UNCHECKED and decision.verdict.allowed, sent)
        return outcome
