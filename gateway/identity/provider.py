"""What the services that vouch for keys have in common."""

import enum
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

import structlog

from gateway.config.digests import digest
from gateway.http.retry_after import seconds_to_wait
from gateway.identity.caller import Client

if TYPE_CHECKING:
    import aiohttp

# A request may be waiting for the answer.
_CALL_TIMEOUT = 2.0
_MAX_ANSWER = 1 << 20
_LONGEST_NAME = 200
LONGEST_CACHE_KEY = 1024

log = structlog.get_logger()

# Is told of each new answer, with when it was issued, in seconds, if it says.
Note = Callable[[Client, int | None], None]


def ignore_note(client: Client, issued: int | None) -> None:
    pass


class Unresolved(enum.Enum):
    UNASKED = enum.auto()
    UNANSWERED = enum.auto()


class ServiceError(Exception):
    """Its text holds no key, and no part of the service's URL."""

    def __init__(self, cause: str, fix: str = "", wait: float = 0.0) -> None:
        super().__init__(cause)
        self.fix = fix
        self.wait = wait  # in seconds, from Retry-After


def cache_key(key: str) -> str | bytes:
    """A long key is cached by its hash, so that a cache's size also bounds its bytes."""
    return key if len(key) <= LONGEST_CACHE_KEY else digest(key)


def key_id(hashed: bytes) -> str:
    """Names a key by the start of its digest."""
    return hashed[:8].hex()


def as_name(value: object) -> str | None:
    """A client's or tier's name from outside, which may be a number there."""
    if isinstance(value, bool) or not isinstance(value, str | int):
        return None
    return str(value) if 0 < len(str(value)) <= _LONGEST_NAME else None


class IdentityProvider:
    """Not an ABC, whose isinstance is slow."""

    service = ""
    uses_proxy = False  # the one in HTTPS_PROXY

    def __init__(self, note: Note) -> None:
        self.down = False
        self._note_client = note
        self._claim_names: frozenset[str] = frozenset()
        self._outage_logged = False
        self._fix_logged = False
        self._session: aiohttp.ClientSession | None = None

    def recall(self, key: str) -> Client | Unresolved | None:
        """What is known without waiting. None means that it is no key."""
        raise NotImplementedError

    async def ask(self, key: str) -> Client | Unresolved | None:
        raise NotImplementedError

    def keep_claims(self, names: frozenset[str]) -> None:
        """Name the claims that limits count by. Clients that lack a new one are learnt again."""
        if names - self._claim_names:
            self._expire_answers()
        self._claim_names = names

    def _expire_answers(self) -> None:
        raise NotImplementedError

    def asking_costs_a_call(self, key: str) -> bool:
        """Whether a stranger could load the service by making up keys like this one."""
        return False

    def known_clients(self) -> Iterable[Client]:
        raise NotImplementedError

    def start(self) -> None:
        """Begin any work in the background."""

    async def close(self) -> None:
        if self._session:
            await self._session.close()

    async def _call(self, method: str, url: str, json: object = None) -> tuple[int, bytes]:
        """Raises ServiceError, also for a 429 or a 5xx."""
        # Here, since `simulate` and `explain` make no calls, and would start more slowly.
        import aiohttp

        from gateway.net.outbound import as_written, open_session, proxy_for

        self._session = self._session or open_session(_CALL_TIMEOUT)
        try:
            async with self._session.request(
                method,
                target := as_written(url),
                json=json,
                allow_redirects=json is None,  # a redirect must not take a key elsewhere
                proxy=proxy_for(target) if self.uses_proxy else None,
            ) as response:
                if response.status == 429 or response.status >= 500:
                    field = response.headers.get
                    wait = seconds_to_wait(field("Retry-After"), field("Date"))
                    raise ServiceError(f"it answered {response.status}", wait=wait or 0.0)
                body = b""
                async for chunk in response.content.iter_any():
                    body += chunk
                    if len(body) > _MAX_ANSWER:
                        raise ServiceError("its answer is over 1 MiB")
                return response.status, body
        except (aiohttp.ClientError, OSError, RuntimeError, ValueError) as error:
            raise ServiceError(type(error).__name__) from None

    def _note(self, error: ServiceError | None) -> None:
        self.down = bool(error)
        if not error:
            if self._outage_logged:
                log.info(f"{self.service}_recovered")
            self._outage_logged = False
        elif error.fix:
            # Only once: such an error may be about one key, and recur between good answers.
            if not self._fix_logged:
                log.error(f"{self.service}_unavailable", cause=str(error), fix=error.fix)
                self._outage_logged = self._fix_logged = True
        elif not self._outage_logged:
            log.error(f"{self.service}_unavailable", cause=str(error))
            self._outage_logged = True
