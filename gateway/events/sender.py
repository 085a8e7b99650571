"""POSTs events to the operator's receiver, signed as Standard Webhooks specifies."""

import asyncio
import base64
import contextlib
import hashlib
import hmac
import json
import random
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Any

import aiohttp

from gateway.config.events import Events
from gateway.net.outbound import as_written, open_session, proxy_for
from gateway.subjects import display
from gateway.summed_log import SummedLog

Event = dict[str, Any]

# Both are for each type of event, so that a flood of bans delays no quota's event.
MAX_BACKLOG = 10_000
MAX_OPEN_CALLS = 4

_CALL_TIMEOUT = 15.0
# A call that fails at once keeps its place this long, so a dead receiver takes little of our time.
_REST_AFTER_FAILURE = 0.1
_FIRST_RETRY = 2.0
_LONGEST_RETRY = 300.0
_RETRY_FOR = 3600.0
# At a stop, the whole backlog has this long for one more attempt.
_LAST_ATTEMPT = 2.0


class EventSender:
    def __init__(self) -> None:
        self.counts = Counter[tuple[str, str]]()  # by type and outcome
        self._settings: Events | None = None
        self._session: aiohttp.ClientSession | None = None
        self._deliveries: defaultdict[str, set[asyncio.Task[None]]] = defaultdict(set)
        self._calls = defaultdict[str, asyncio.Semaphore](lambda: asyncio.Semaphore(MAX_OPEN_CALLS))
        self._stopping = asyncio.Event()
        self._failures = SummedLog("event_failed", "cause", "warning")
        self._drops = SummedLog("event_dropped", "cause", "error")

    def configure(self, settings: Events | None) -> None:
        """Events that are waiting go to the new URL, with the new secret."""
        self._settings = settings

    @property
    def backlog(self) -> int:
        return sum(map(len, self._deliveries.values()))

    def send_ban(self, limit: str, subject: str, start: int) -> None:
        name = hashlib.sha256(f"{limit} {subject} {start}".encode()).hexdigest()[:32]
        self.send(
            {"id": f"evt_{name}", "type": "banned", "limit": limit, "subject": display(subject)}
        )

    def send(self, event: Event, on_unsent: Callable[[], None] = lambda: None) -> None:
        """Returns at once. Calls `on_unsent` if a full backlog or a stop drops the event."""
        if not self._settings:
            return
        deliveries = self._deliveries[event["type"]]
        if len(deliveries) >= MAX_BACKLOG:
            self._drop(event, f"{MAX_BACKLOG:,} {event['type']} events are already waiting")
            on_unsent()
            return
        delivery = asyncio.create_task(self._deliver(event, on_unsent))
        deliveries.add(delivery)
        delivery.add_done_callback(deliveries.discard)

    async def close(self) -> None:
        self._stopping.set()
        if deliveries := [each for of_type in self._deliveries.values() for each in of_type]:
            _, unfinished = await asyncio.wait(deliveries, timeout=_LAST_ATTEMPT)
            for delivery in unfinished:
                delivery.cancel()
            await asyncio.gather(*unfinished, return_exceptions=True)
        if self._session:
            await self._session.close()

    async def _deliver(self, event: Event, on_unsent: Callable[[], None]) -> None:
        try:
            if cause := await self._retry_until_taken(event):
                self._drop(event, cause)
            else:
                self.counts[event["type"], "delivered"] += 1
        except asyncio.CancelledError:
            self._drop(event, "the gateway stopped before the receiver accepted it")
            on_unsent()
            raise

    async def _retry_until_taken(self, event: Event) -> str | None:
        """Returns why it gave up, if it did."""
        clock = asyncio.get_running_loop().time
        deadline, pause = clock() + _RETRY_FOR, _FIRST_RETRY
        while True:
            async with self._calls[event["type"]]:
                if clock() > deadline:
                    return "the receiver did not accept it within an hour"
                if not self._settings:
                    return "[events] was removed from the file"
                if not (failure := await self._post(event, self._settings)):
                    return None
                self._failures.add(failure)
                self.counts[event["type"], "failed"] += 1
                await asyncio.sleep(_REST_AFTER_FAILURE)
            await self._wait_to_retry(pause * random.uniform(0.75, 1))
            pause = min(2 * pause, _LONGEST_RETRY)

    async def _wait_to_retry(self, seconds: float) -> None:
        """A stop ends the wait early, once."""
        if self._stopping.is_set():
            await asyncio.sleep(seconds)
            return
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._stopping.wait()

    async def _post(self, event: Event, settings: Events) -> str | None:
        """Returns the cause of a failure. That holds no part of the URL, which may be secret."""
        self._session = self._session or open_session(_CALL_TIMEOUT)
        url = as_written(settings.url)
        body = json.dumps(event).encode()
        headers = _headers(event["id"], body, settings.secret)
        try:
            # After a 301 or 302 the POST would become a GET, and its 200 would pass for success.
            async with self._session.post(
                url, data=body, headers=headers, proxy=proxy_for(url), allow_redirects=False
            ) as response:
                return None if 200 <= response.status < 300 else f"it answered {response.status}"
        except (aiohttp.ClientError, OSError, ValueError) as error:
            return type(error).__name__

    def _drop(self, event: Event, cause: str) -> None:
        self._drops.add(cause)
        self.counts[event["type"], "dropped"] += 1


def _headers(event_id: str, body: bytes, key: bytes | None) -> dict[str, str]:
    """For one attempt: a receiver refuses an old timestamp, so a retry is signed afresh."""
    timestamp = str(int(time.time()))
    headers = {
        "Content-Type": "application/json",
        "User-Agent": "gateway",
        "webhook-id": event_id,
        "webhook-timestamp": timestamp,
    }
    if key:
        signature = hmac.digest(key, f"{event_id}.{timestamp}.".encode() + body, "sha256")
        headers["webhook-signature"] = "v1," + base64.b64encode(signature).decode()
    return headers
