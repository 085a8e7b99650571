"""A receiver of events, which checks each signature with the Standard Webhooks library."""

import asyncio

from standardwebhooks import Webhook

from tests.support.origin import response_bytes
from tests.support.waiting import until

SECRET = "whsec_dGhpcyBpcyBhIGtleSBmb3IgdGVzdHMgb25seQ=="


class Receiver:
    """Answers with each of `statuses` in turn and then with 200, while `answering` is set."""

    async def start(self, start_origin):
        self.statuses = []
        self.answering = asyncio.Event()
        self.answering.set()
        origin = await start_origin(self._answer)
        self.requests, self.url = origin.requests, f"{origin.url}/hooks"
        self.toml = f'events = {{ url = "{self.url}", secret = "{SECRET}" }}\n'
        return self

    async def _answer(self, request, wire):
        await self.answering.wait()
        status = self.statuses.pop(0) if self.statuses else "200 OK"
        return response_bytes(status=status, headers={"Location": "/elsewhere"})

    @property
    def events(self):
        return [Webhook(SECRET).verify(each.body, dict(each.headers)) for each in self.requests]

    async def has(self, count):
        await until(lambda: len(self.requests) >= count)
        return self.events
