"""POSTs an event to the operator's receiver, and heeds its answer, as Standard Webhooks says."""

import asyncio
import base64
import hmac
import math
import time
from typing import NamedTuple

import aiohttp

from gateway.config.events import Events
from gateway.http.retry_after import seconds_to_wait
from gateway.net.outbound import as_written, open_session, proxy_for

_CALL_TIMEOUT = 15.0
_LONGEST_WAIT = 3600.0  # whatever Retry-After says
# These say that the receiver is busy, so all events wait: for its Retry-After, or else this long.
_BUSY = (429, 502, 503, 504)
_BUSY_FOR = 1.0
_GONE = "it answered 410, so nothing more is sent until a reload"


class Failure(NamedTuple):
    cause: str  # with no part of the URL, which may be secret
    wait: float = 0.0  # in seconds, from Retry-After


class Webhook:
    def __init__(self) -> None:
        self.settings: Events | None = None
        self._session: aiohttp.ClientSession | None = None
        self._paused_until = 0.0

    def configure(self, settings: Events | None) -> None:
        if settings != self.settings or self._paused_until == math.inf:
            self._paused_until = 0.0
        self.settings = settings

    @property
    def pause(self) -> float:
        """The seconds until it may be called."""
        left = self._paused_until - asyncio.get_running_loop().time()
        return max(0.0, left) if self.settings else math.inf

    async def post(self, event_id: str, body: bytes) -> Failure | None:
        settings = self.settings
        assert settings
        try:
            status, wait = await self._call(settings, event_id, body)
        except (aiohttp.ClientError, OSError, ValueError) as error:
            return Failure(type(error).__name__)
        if 200 <= status < 300:
            return None
        wait = min(wait or 0.0, _LONGEST_WAIT)
        if settings == self.settings and status in (410, *_BUSY):
            pause = math.inf if status == 410 else wait or _BUSY_FOR
            self._paused_until = max(self._paused_until, asyncio.get_running_loop().time() + pause)
        return Failure(_GONE if status == 410 else f"it answered {status}", wait)

    async def _call(self, settings: Events, event_id: str, body: bytes) -> tuple[int, float | None]:
        """Returns the status, and the wait that the answer asks for."""
        self._session = self._session or open_session(_CALL_TIMEOUT)
        async with self._session.post(
            url := as_written(settings.url),
            data=body,
            headers=_headers(event_id, body, settings.secret),
            proxy=proxy_for(url),
            # After a 301 or 302 the POST would become a GET, and its 200 would pass for success.
            allow_redirects=False,
        ) as response:
            field = response.headers.get
            return response.status, seconds_to_wait(field("Retry-After"), field("Date"))

    async def close(self) -> None:
        if self._session:
            await self._session.close()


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
