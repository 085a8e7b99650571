"""The one way to decide a request: for the proxy, `explain` and `simulate` alike."""

import asyncio
from collections.abc import Callable

import structlog

from gateway.config.loading import Config
from gateway.http.errors import INTERNAL
from gateway.http.request import RequestInfo
from gateway.identity.authenticator import Authenticator
from gateway.identity.caller import Client
from gateway.identity.proxies import Proxies
from gateway.limiter.decision import Decision
from gateway.limiter.lookup_reservation import LookupReservation
from gateway.limiter.router import Router
from policies.model import StoreError
from policies.stores import LimitStore
from policies.stores.memory import MemoryStore

log = structlog.get_logger()


class Limiter:
    _asks_providers = True

    def __init__(
        self, config: Config, store: LimitStore, previous: "Limiter | None" = None
    ) -> None:
        """What `previous` has learnt about keys and proxies is kept across a reload."""
        self.config = config
        self.settings = config.settings
        self.store = store
        self.router = Router(config)
        self.authenticator: Authenticator = Authenticator(
            config, previous.authenticator if previous else None
        )
        self._proxies: Proxies = Proxies(
            config.settings.server, previous._proxies if previous else None
        )
        self._lookups: set[asyncio.Task[None]] = set()

    def check(
        self, request: RequestInfo, then: Callable[[Decision], None], client: Client | None = None
    ) -> None:
        """Identify, route and admit the request. Calls `then` once, perhaps at once.

        `client` is for a request whose client is known from elsewhere, such as a log.
        """
        decision = Decision(request, self.store, then, client)
        if lines := request.headers.getall(self._proxies.header, None):
            decision.address = self._proxies.client_address(request, lines)
        self.authenticator.identify(decision)
        if decision.unresolved and self._asks_providers:
            task = asyncio.create_task(self._resolve_keys_and_admit(decision))
            self._lookups.add(task)
            task.add_done_callback(self._lookups.discard)
            return
        decision.route, limits = self.router.route(decision)
        decision.limits = limits
        self.store.check(limits.plan, limits.subjects(decision), decision.conclude)

    async def _resolve_keys_and_admit(self, decision: Decision) -> None:
        reservation = LookupReservation(self.store, self.router, decision)
        try:
            await reservation.resolve_keys(self.authenticator)
            decision.route, decision.limits = self.router.route(decision)
            verdict = await reservation.admit(decision.limits)
        except StoreError as error:
            decision.conclude(error)
        except Exception:
            log.exception("request_failed")
            decision.conclude(INTERNAL)
        else:
            decision.conclude(verdict)


class OfflineLimiter(Limiter):
    """Decides at once, in memory. A key that only a provider could vouch for counts as none."""

    _asks_providers = False

    def __init__(self, config: Config, store: MemoryStore | None = None) -> None:
        super().__init__(config, store or MemoryStore())

    def decide(self, request: RequestInfo, client: Client | None = None) -> Decision:
        decided: list[Decision] = []
        self.check(request, decided.append, client)
        return decided[0]
