"""Gateways without their HTTP half, which share a store and a clock that the test moves."""

import json
from datetime import UTC, datetime

from gateway.config.loading import load
from gateway.control import client_actions, override_actions, record, transfer
from gateway.control.actor import Actor
from gateway.control.closing import Closer
from gateway.control.record import Selection
from gateway.identity.caller import Client
from gateway.limiter.limiter import Limiter, LimiterState
from policies.changes.copy import Changes
from policies.changes.file import FileChanges
from policies.changes.follower import Follower
from policies.model import SECOND
from policies.periods import ACCOUNT_DAY
from policies.stores import admit
from policies.stores.memory import MemoryStore
from policies.stores.quota_file import QuotaFile
from policies.tickets import new_ticket
from tests.support.stores import EPOCH, Clock, fleet_store, plan, quota

HOUR, DAY = 3600, 86_400
PLANS = {"free": 100, "pro": 1000}
FILE = f"""
upstreams.api.url = "http://127.0.0.1:9000"
events.url = "http://127.0.0.1:9000/hooks"
keys.jwt = {{ secret = "{"s" * 32}", tier_claim = "plan" }}
keys.lookup = "http://127.0.0.1:9000/keys"
[limits.monthly]
per = "client"
quota = "100/month"
overage = "50%"
tiers.pro = "1000/month"
"""


def instant(text):
    return round(datetime.fromisoformat(text).timestamp()) * SECOND


async def all_pages(read, *arguments):
    page, cursor = await read(*arguments, None)
    pages = [page]
    while cursor:
        page, cursor = await read(*arguments, cursor)
        pages.append(page)
    return pages


class Gateway:
    async def start(self, fleet, name):
        self.fleet, self.name, self.file = fleet, name, None
        clock, path = fleet.clock, fleet.folder / f"{name}.db"
        if fleet.redis:
            self.store = await fleet_store(fleet.redis.url, clock, clock, spool_beside=path)
            for task in self.store._tasks:  # the test decides when Redis is back
                task.cancel()
        else:
            self.store = MemoryStore(clock)
            self.file = QuotaFile(path, self.store)
        self.state = LimiterState(self.store, fleet.follower.changes)
        self.limiter = Limiter(fleet.config, self.state)
        self.closer = Closer(lambda: self.limiter, fleet.send, lambda: fleet.elapsed)
        return self

    async def stop(self):
        await (self.file or self.store).close()

    async def request(self, name, tier="free", issued=None, day=ACCOUNT_DAY, cost=1):
        """With a token if it has no `day`, and otherwise with a key that the lookup knows."""
        self.state.note(Client(name, tier, day), issued)
        client = self.limiter.authenticator.client(name, tier, True, day)
        (met,) = self.limiter.router.allowances(client, ["monthly"]).met
        return await admit(self.store, plan((met.rule, cost)), (client.subject,))

    async def act(self, action, *arguments):
        actor = Actor("admin", "127.0.0.1", new_ticket())
        return await action(self.limiter, self.fleet.follower, actor, *arguments)

    async def grant(self, name, units):
        await self.act(override_actions.grant, name, "monthly", units, "")

    async def override(self, name, units, seconds):
        wanted = "monthly", f"{units}/month", None, seconds * SECOND, ""
        await self.act(override_actions.override, name, *wanted)

    async def set_plan(self, name, tier=None, day=None, seconds=0):
        await self.act(client_actions.set_plan, name, tier, day, seconds * SECOND, "")


class Fleet:
    """Two gateways on Redis, or else one on a quota file. The clock starts on 1 January 2100."""

    async def start(self, folder, redis):
        self.folder, self.redis, self.clock, self.elapsed = folder, redis, Clock(), 0
        self.events, self.failure = [], None
        self.configure(FILE)
        changes = FileChanges(folder / "changes.db", self.clock)
        self.follower = Follower(Changes(self.clock), changes)
        await self.follower.start()
        self.gateways = [await Gateway().start(self, name) for name in "ab"[: 2 if redis else 1]]
        self.first, self.last = self.gateways[0], self.gateways[-1]
        await self.close_periods()
        return self

    async def stop(self):
        await self.follower.close()
        for gateway in self.gateways:
            await gateway.stop()

    def configure(self, text):
        (self.folder / "gateway.toml").write_text(text)
        self.config = load(self.folder / "gateway.toml")
        for gateway in getattr(self, "gateways", ()):
            gateway.limiter = Limiter(self.config, gateway.state, gateway.limiter)

    async def send(self, events):
        if self.failure:
            self.failure(events)
        self.events += json.loads(json.dumps(events))

    async def restart(self, gateway):
        await gateway.stop()
        if self.redis:
            self.redis.call("DEL", "test:{test}:v2:closer")  # a lease lapses in real time
        await gateway.start(self, gateway.name)

    async def settle(self):
        for gateway in self.gateways:
            if gateway.store.available:  # a peek follows all that has been sent
                await gateway.store.peek(plan(quota("1/day")), ("nobody",))

    async def wait(self, seconds, jump=False):
        await self.settle()
        self.clock.now += seconds * SECOND
        self.elapsed += 0 if jump else seconds
        for gateway in self.gateways if self.redis else ():
            gateway.store._redis.expire_encodings()

    async def go_to(self, date, seconds=0, jump=False):
        await self.wait((instant(f"2100-{date}T00:00Z") - self.clock.now) // SECOND + seconds, jump)

    async def close_periods(self):
        await self.settle()
        for gateway in self.gateways:
            await gateway.closer.close()
            await gateway.closer.announce()

    async def rows(self, client=None):
        """All of them, in order."""
        await self.settle()
        since = datetime.fromtimestamp(EPOCH // SECOND, UTC).date()
        rows = {}
        now = datetime.fromtimestamp(self.clock.now // SECOND, UTC)
        months = [divmod(now.year * 12 + now.month - 1 - back, 12) for back in range(3)]
        for selection in [(None, since), *(((y, m + 1), None) for y, m in months), (None, None)]:
            pages = await all_pages(
                record.read_rows, self.last.limiter, Selection(*selection, client)
            )
            rows |= {row[:4]: row.as_object() for page in pages for row in page}
        return [rows[key] for key in sorted(rows)]

    async def table(self, *columns):
        """Each row's dates, as MM-DD, and these columns."""
        return [
            (row["period_start"][5:10], row["period_end"][5:10], *(row[each] for each in columns))
            for row in await self.rows()
        ]

    async def backup(self):
        await self.settle()
        limiter = self.first.limiter
        accounts = await all_pages(transfer.read_accounts, limiter)
        return accounts, await all_pages(transfer.read_entries, limiter)

    async def lose_everything(self):
        for gateway in self.gateways:
            await gateway.stop()
        if self.redis:
            self.redis.call("FLUSHALL")
        for file in self.folder.glob("a.db*"):
            file.unlink()
        for gateway in self.gateways:
            await gateway.start(self, gateway.name)

    async def restore(self, backup, origin=""):
        for accounts in backup[0]:
            await transfer.merge_accounts(self.last.limiter, accounts)
        for entries in backup[1]:
            await transfer.merge_entries(self.last.limiter, entries, origin, True)
