"""What admission works with: one configuration, compiled, and the state that outlives it."""

from collections.abc import Callable
from time import monotonic

from gateway.addresses import Address
from gateway.config.loading import Config
from gateway.config.sources import LLM, MODEL
from gateway.http.request import RequestInfo
from gateway.identity.authenticator import Authenticator
from gateway.identity.caller import Caller, Client
from gateway.identity.proxies import Proxies
from gateway.limiter.bans import Bans
from gateway.limiter.decision import UNCHECKED, Decision
from gateway.limiter.prices import CacheUse, PriceList
from gateway.rules.limit_set import NO_LIMITS
from gateway.rules.router import Router
from gateway.rules.routes import NO_MATCH
from policies.accounts import Statement
from policies.changes.copy import Changes
from policies.model import SECOND
from policies.stores import Store
from policies.stores.subject_index import SubjectIndex
from policies.waiting.holds import Holds
from policies.waiting.room import WaitingRoom


class LimiterState:
    """What a process keeps through every reload."""

    def __init__(
        self, store: Store, changes: Changes, clock: Callable[[], float] = monotonic
    ) -> None:
        self.store = store
        self.changes = changes
        self.subjects = SubjectIndex(store)
        # A shadow limit's bans are kept apart, only so that each is logged once.
        self.shadow_bans = Changes(changes.now)
        self.room = WaitingRoom(store, lambda: changes.bans_made, clock)
        self.holds = Holds(self.room, store)
        self.cache_use = CacheUse()

    def note(self, client: Client, issued: int | None) -> None:
        """Tell its account what a token or the lookup has said. With no time, that is new."""
        if ledger := self.store.ledger:
            tier, now = client.tier.encode(errors="replace").decode(), ledger.now() // SECOND
            issued = now if issued is None else issued
            ledger.note(client.subject, Statement(tier, issued, client.billing_day, now))


class Limiter:
    def __init__(
        self,
        config: Config,
        state: LimiterState,
        previous: "Limiter | None" = None,
        authenticator: Authenticator | None = None,
    ) -> None:
        """What `previous` has learnt about keys and proxies is kept across a reload."""
        self.config = config
        self.settings = settings = config.settings
        self.state = state
        self.store = state.store
        self.changes = state.changes
        self.router = Router(config, state.changes)
        self.authenticator: Authenticator = authenticator or Authenticator(
            config, state.changes, state.note, previous.authenticator if previous else None
        )
        self._proxies: Proxies = Proxies(settings.server, previous._proxies if previous else None)
        self.bans = Bans(
            settings, self.router, self.authenticator, state.changes, state.shadow_bans
        )
        self.prices = PriceList(settings.prices)
        self.meters_llm = any(each.cost_from == LLM for each in settings.limits.values())
        self.body_sources = settings.body_sources | ({MODEL} if self.meters_llm else set())
        self.body_may_exempt = any(each.exempt and each.tests_body for each in settings.routes)

    def with_rules(self, config: Config) -> "Limiter":
        """One with other routes and limits, and the same keys and bans."""
        limiter = Limiter(config, self.state, self, self.authenticator)
        limiter.bans = self.bans
        return limiter

    def identify(self, request: RequestInfo, client: Client | None = None) -> Caller:
        """`client` is for a request whose client is known from elsewhere, such as a log."""
        return self.authenticator.identify(request, self._address(request), client)

    def _address(self, request: RequestInfo) -> Address:
        lines = request.headers.getall(self._proxies.header, None)
        return self._proxies.client_address(request, lines) if lines else request.peer

    def undecided(self, request: RequestInfo) -> Decision:
        """For the record of a request that is answered before any limit."""
        caller = Caller(request, self._address(request))
        return Decision(caller, NO_MATCH, NO_LIMITS, UNCHECKED, None, None, "")
