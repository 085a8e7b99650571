"""Asks the user's own service about keys that the file does not list."""

import asyncio
import json
import time
from collections.abc import Callable, Iterable

from gateway.config.digests import digest
from gateway.config.limits import DEFAULT_TIER
from gateway.identity.caller import Client
from gateway.identity.claims import pick_claims
from gateway.identity.provider import (
    IdentityProvider,
    Note,
    ServiceError,
    Unresolved,
    as_name,
    cache_key,
    ignore_note,
    key_id,
)
from policies.cache import BoundedCache

_KNOWN_FOR = 60.0
_UNKNOWN_FOR = 5.0
# A key in steady use is asked about this long before its answer lapses, so nobody waits.
_REFRESH_AHEAD = 5.0
_RETRY_AFTER = 1.0

# Two caches, so that made-up keys never push out real ones.
MAX_KNOWN = 100_000
MAX_UNKNOWN = 10_000
MAX_CALLS = 256

Answer = Client | Unresolved | None


class KeyLookup(IdentityProvider):
    """It is called directly, as upstreams are: it is the user's own, and is sent keys."""

    service = "key_lookup"

    def __init__(
        self, url: str, clock: Callable[[], float] = time.monotonic, note: Note = ignore_note
    ) -> None:
        super().__init__(note)
        self._url = url
        self._clock = clock
        self._known = BoundedCache[str | bytes, tuple[Client, float, float]](MAX_KNOWN)
        self._unknown = BoundedCache[str | bytes, tuple[Unresolved | None, float]](MAX_UNKNOWN)
        self._calls: dict[str, asyncio.Task[Answer]] = {}

    def recall(self, key: str) -> Answer:
        now, cached_as = self._clock(), cache_key(key)
        if known := self._known.get(cached_as):
            client, refresh_at, lapses_at = known
            if now >= lapses_at and not self.down:
                return Unresolved.UNASKED
            if now >= refresh_at:
                self._call_about(key)
            return client
        answer, lapses_at = self._unknown.get(cached_as, (None, 0.0))
        return answer if now < lapses_at else Unresolved.UNASKED

    def _expire_answers(self) -> None:
        # Expired rather than removed, since they still serve during an outage.
        self._known.update({key: (known[0], 0.0, 0.0) for key, known in self._known.items()})

    def asking_costs_a_call(self, key: str) -> bool:
        return cache_key(key) not in self._known and key not in self._calls

    async def ask(self, key: str) -> Answer:
        answer = self.recall(key)
        if answer is not Unresolved.UNASKED:
            return answer
        call = self._call_about(key)
        return await asyncio.shield(call) if call else self._last_known(key)

    def known_clients(self) -> Iterable[Client]:
        return (client for client, _, _ in reversed(self._known.values()))

    def _last_known(self, key: str) -> Answer:
        known = self._known.get(cache_key(key))
        return known[0] if known else Unresolved.UNANSWERED

    def _call_about(self, key: str) -> asyncio.Task[Answer] | None:
        if key not in self._calls and len(self._calls) < MAX_CALLS:
            self._calls[key] = asyncio.create_task(self._learn(key))
        return self._calls.get(key)

    async def _learn(self, key: str) -> Answer:
        try:
            answer: Answer = _read(
                *await self._call("POST", self._url, {"key": key}), self._claim_names
            )
        except ServiceError as error:
            self._note(error)
            answer, ahead = self._last_known(key), 0.0
            # For this key alone, or made-up keys could keep real ones from being asked about.
            fresh_for = max(_RETRY_AFTER, min(error.wait, _KNOWN_FOR))
        else:
            self._note(None)
            fresh_for, ahead = _KNOWN_FOR if answer else _UNKNOWN_FOR, _REFRESH_AHEAD
            if isinstance(answer, Client):
                answer.set_key_id(key_id(digest(key)))
        finally:
            del self._calls[key]
        cached_as = cache_key(key)
        self._known.pop(cached_as, None)
        self._unknown.pop(cached_as, None)
        lapses_at = self._clock() + fresh_for
        if isinstance(answer, Client):
            self._known.put(cached_as, (answer, lapses_at - ahead, lapses_at))
            self._note_client(answer, None)
        else:
            self._unknown.put(cached_as, (answer, lapses_at))
        return answer


def _read(status: int, body: bytes, claim_names: Iterable[str]) -> Client | None:
    if status in (404, 410):
        return None
    if status in (401, 403):  # perhaps from a firewall, so it must not revoke every key
        raise ServiceError(
            f"it answered {status}",
            "answer 404 for a key that is unknown or revoked;"
            f" a {status} counts as an outage, in which known keys keep working",
        )
    if status != 200:
        raise ServiceError(f"it answered {status}")
    try:
        answer = json.loads(body)
        name = as_name(answer["client"])
        tier = as_name(answer.get("tier") or DEFAULT_TIER)
        billing_day = int(answer.get("billing_day") or 1)
        if name and tier and 1 <= billing_day <= 31:
            client = Client(name, tier, billing_day)
            client.claims = pick_claims(answer, claim_names)
            return client
    except (ValueError, TypeError, KeyError, OverflowError, RecursionError):
        pass
    raise ServiceError('its answer is not {"client": NAME, "tier": NAME, "billing_day": 1 to 31}')
