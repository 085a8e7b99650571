"""One request in the waiting room: held by a limit, and then in its upstream's queue."""

from collections.abc import Callable, Sequence

from gateway.http.browsers import wants_page
from gateway.http.errors import STORE_DOWN, ErrorReply
from gateway.identity.caller import Caller
from gateway.identity.visitors import VisitorCookies
from gateway.limiter.limiter import Limiter
from gateway.rules.routes import RouteMatch
from policies.model import Plan, StoreError, Verdict
from policies.stores import OnVerdict
from policies.waiting.hold import Hold
from policies.waiting.queue import Permit, Place, Queue
from policies.waiting.room import RESUMING
from policies.waiting.waiter import Shed, Waiter

# An older cookie goes no sooner, or those who came last week would keep out those who came today.
_GREATEST_AGE = 600.0
# When a crawl begins, a person gets in sooner by the waiting page than by waiting out `max_wait`.
_WAIT_WITHOUT_COOKIE = 3.0

LEFT = ErrorReply(408, "bad_request", "the connection closed while the request was waiting")
_SHED_MESSAGES = {
    "queue_full": "too many requests are waiting for the upstream; retry later",
    "queue_timeout": "the request waited too long for its turn; retry later",
    "store_unavailable": STORE_DOWN.message,
}

# Its second argument is the index of the only limit that the verdict is about, if there is one.
OnHeld = Callable[[Verdict | StoreError | ErrorReply, int | None], None]


class Waits:
    def __init__(
        self, limiter: Limiter, caller: Caller, route: RouteMatch, has_left: Callable[[], bool]
    ) -> None:
        self._limiter = limiter
        self._caller = caller
        self._route = route
        self._has_left: Callable[[], bool] | None = has_left  # until the request ends
        self._has_key = caller.has_key
        self._waiter: Waiter | None = None  # while it waits
        self._hold: Hold | None = None
        self._ask: Callable[[OnVerdict], None] | None = None
        self._on_held: OnHeld | None = None
        self._on_turn: Callable[[Permit | ErrorReply], None] | None = None

    def hold(
        self,
        plan: Plan,
        subjects: tuple[str, ...],
        max_waits: Sequence[float],
        ask: Callable[[OnVerdict], None],
        then: OnHeld,
    ) -> None:
        self._ask, self._on_held = ask, then
        self._hold = self._waiter = hold = Hold(
            self, self._caller.subject, self._route.rank, self._has_key, plan, subjects, max_waits
        )
        self._limiter.state.holds.admit(hold)

    def queue(
        self, queue: Queue, then: Callable[[Permit | ErrorReply], None], resuming: bool
    ) -> None:
        rank = RESUMING if resuming else self._route.rank
        self._on_turn = then
        self._waiter = place = Place(self, self._caller.subject, rank, self._has_key)
        method = self._caller.request.method
        place.gives_way = not self._route.has_priority and method in ("GET", "HEAD")
        if cookies := self._limiter.authenticator.visitors:
            self._place_by_cookie(place, cookies)
        queue.enter(place)

    def _place_by_cookie(self, place: Place, cookies: VisitorCookies) -> None:
        """An address is one subject with all the cookies issued to it, wherever they are used."""
        caller = self._caller
        if caller.visitor and not self._has_key:
            place.subject = caller.visitor.address_hash
            excess = max(0.0, cookies.age(caller.visitor) - _GREATEST_AGE)
            place.cookie_issued = caller.visitor.issued + int(excess * 1000)
        elif not caller.client:
            place.subject = cookies.address_hash(caller.address)
            if wants_page(caller.request):
                place.newcomer_wait = _WAIT_WITHOUT_COOKIE

    def finish(self, passed: bool, sent: bool) -> None:
        waiter, hold, state = self._waiter, self._hold, self._limiter.state
        self._waiter = self._hold = None
        self._has_left = self._ask = self._on_held = self._on_turn = None
        if waiter:
            state.room.leave(waiter)
        if hold and passed:
            state.holds.finished(hold, sent)

    # What the waiting room asks and tells

    def may_wait(self) -> bool:
        left = not self._has_left or self._has_left()
        cause = LEFT if left else self._limiter.bans.refusal(self._caller)
        if cause and self._waiter and not self._waiter.asking:
            self._limiter.state.room.leave(self._waiter)
            self._turn_away(cause)
        return not cause

    def on_shed(self, shed: Shed) -> None:
        self._turn_away(ErrorReply(503, shed.reason, _SHED_MESSAGES[shed.reason], shed.retry_after))

    def _turn_away(self, cause: ErrorReply) -> None:
        if self._on_turn:
            self._end_turn(cause)
        else:
            self._end_hold(cause, None)

    def ask(self, then: OnVerdict) -> None:
        assert self._ask
        self._ask(then)

    def on_verdict(self, outcome: Verdict | StoreError) -> None:
        self._end_hold(outcome, None)

    def on_no_place(self, index: int, wait: int) -> None:
        assert self._hold
        plan, subject = Plan([self._hold.plan.charges[index]]), self._hold.subjects[index]
        self._end_hold(Verdict(plan, (subject,), False, (wait, 0, wait)), index)

    def _end_hold(self, outcome: Verdict | StoreError | ErrorReply, only: int | None) -> None:
        then, self._on_held, self._waiter = self._on_held, None, None
        if then:
            then(outcome, only)

    def on_permit(self, permit: Permit) -> None:
        self._end_turn(permit)

    def _end_turn(self, turn: Permit | ErrorReply) -> None:
        then, self._on_turn, self._waiter = self._on_turn, None, None
        if then:
            then(turn)
