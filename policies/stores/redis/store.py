"""Names the keys, and encodes each operation for the script."""

import asyncio
import json
from collections import Counter
from collections.abc import Callable
from typing import Any

from policies.cache import BoundedCache
from policies.clock import Clock
from policies.model import SECOND, WIDTH, Claim, LimitStatus, Pace, Plan, Rule
from policies.stores.ledger import KEPT_FOR
from policies.stores.redis.channel import (
    UNPACK,
    Channel,
    NoReply,
    Numbers,
    OnReply,
    Operation,
    Reply,
    Request,
)
from policies.stores.redis.members import Members
from policies.tickets import new_ticket

# Encoded operations hold a calendar's next boundaries, so they are not kept for long.
_REENCODE_AFTER = 60 * SECOND

_MAX_ENCODED = 16_384
# Of the plans with costs of their own. Batches can make thousands of longer ones.
_LONGEST_KEPT = 32
_PEEK_WIDTH = 5
ADJUST_ANSWERS = 2  # what remains, and the reset

# Their states grow with the traffic, so they cannot be a field of the subject's hash.
_OWN_KEY = ("sliding_log", "slots")

Answer = asyncio.Future[Numbers]
# The operation; and each key's prefix, with the index of the subject that completes it.
_Admission = tuple[Operation, list[tuple[str, int]]]


def encode(
    name: str, keys: int = 1, answers: int = 0, ticketed: bool = False, **details: Any
) -> Operation:
    width = answers + 1
    described = {"name": name, "keys": keys, "width": width, "ticketed": ticketed, **details}
    return Operation(json.dumps(described, separators=(",", ":")).encode(), width)


_HEARTBEAT = encode("heartbeat", keys=2, answers=3, ticketed=True)
_LEAVE = encode("leave", keys=2, ticketed=True)
_FINISH_BATCH = encode("finish_batch", kept=KEPT_FOR)
_RENEW = encode("renew", ticketed=True)
_SERVED = encode("served", answers=1, ticketed=True)
_RELEASE = encode("release", ticketed=True)


def _ignore(reply: Reply, context: object) -> None:
    pass


def _tell_served(reply: Reply, then: Callable[[int], None]) -> None:
    then(0 if isinstance(reply, NoReply) else UNPACK[len(reply)](reply)[0])


def _own_ticket(plan: Plan, slots: str) -> str:
    """What only this request has; see `reserve` in reservations.lua."""
    costs = ",".join([str(int(charge.cost)) for charge in plan.charges])
    if not plan.lease:
        return f'["{slots}",[{costs}]]'
    units = ",".join([str(each) for each in plan.lease.units.values()])
    return f'["{slots}",[{costs}],"{plan.lease.id}",[{units}]]'


class RedisStore:
    """Each method joins the channel at once, so operations run in the order of the calls."""

    def __init__(self, channel: Channel, members: Members, clock: Clock) -> None:
        self._process = f"{new_ticket()}/2"  # without the "/2", 0.2.0 would take it for 0.1.0
        self._channel = channel
        self._members = members
        self._prefix = channel.prefix
        self._clock = clock
        self._admissions = BoundedCache(_MAX_ENCODED, self._encode_admission)
        self._reserves = BoundedCache(_MAX_ENCODED, self._encode_reserve)
        self._adjustments = BoundedCache(_MAX_ENCODED, self._encode_adjustment)
        self._adjustments_once = BoundedCache(_MAX_ENCODED, self._encode_adjustment_once)
        self._encoded_at = clock()

    def key(self, rule: Rule, subject: str) -> str:
        """The subject's hash, or else the bucket's own key.

        Finding a key costs Redis more than the arithmetic does. A hash for each limit would be
        cheaper still, but Redis 7.0 cannot expire a field, and would stall to free a large hash.
        """
        family = f"{rule.family}:" if rule.algorithm in _OWN_KEY else ""
        return f"{self._prefix}{family}{subject}"

    def _encode_admission(self, plan: Plan) -> _Admission:
        return self._encode_plan(plan, "admit", bool(plan.slots))

    def _encode_reserve(self, kind: tuple[Plan, tuple[int, ...]]) -> _Admission:
        """Redis keeps how to give each leased part back, since this process may not live to say."""
        plan, indexes = kind
        leased = [(at, self._adjustments[plan.charges[at].rule].text.decode()) for at in indexes]
        return self._encode_plan(plan, "reserve", True, leased=leased)

    def _encode_plan(self, plan: Plan, kind: str, ticketed: bool, **details: Any) -> _Admission:
        groups: dict[tuple[str, int], list[dict[str, Any]]] = {}
        repeats = Counter[str]()  # a rule that comes again has another subject
        for index, (rule, cost) in enumerate(plan.charges):
            repeats[rule.family] += 1
            name = rule.family if rule.algorithm in _OWN_KEY or rule.own_subjects else rule.per
            group = groups.setdefault((name, repeats[rule.family]), [])
            group.append({**self._describe(rule, cost), "index": index})
        answers, details["groups"] = WIDTH * len(plan.charges), [*groups.values()]
        operation = encode(kind, len(groups), answers, ticketed, **details)
        indexes = [group[0]["index"] for group in groups.values()]
        prefixes = [(self.key(plan.charges[index].rule, ""), index) for index in indexes]
        return operation, prefixes

    def _encode_adjustment(self, rule: Rule) -> Operation:
        return encode("adjust", answers=ADJUST_ANSWERS, ticketed=True, rule=self._describe(rule))

    def _encode_adjustment_once(self, rule: Rule) -> Operation:
        described = self._describe(rule)
        return encode("adjust_once", 2, ADJUST_ANSWERS, True, rule=described, kept=KEPT_FOR)

    def _describe(self, rule: Rule, cost: int | None = None) -> dict[str, Any]:
        described: dict[str, Any] = {
            "algorithm": rule.algorithm,
            "count": rule.count,
            "period": rule.period,
            "capacity": rule.capacity,
        }
        if rule.algorithm not in _OWN_KEY:
            described["field"] = rule.family
        if cost is not None:
            described |= {"cost": cost, "ceiling": rule.ceiling}
            if rule.charged_after:
                described["least"] = 1
        if rule.algorithm == "sliding_window":
            described["slices"] = rule.slices
        if rule.shadow:
            described["shadow"] = True
        if rule.calendar:
            # Redis picks among these by its own clock, which may be a whole period off ours.
            start, end = rule.calendar.period_at(self._clock())
            described["boundaries"] = [start, end, rule.window_end(end)]
            described["latest_end"] = rule.calendar.latest_end(self._clock())
        if rule.recorded and rule.calendar:
            described["terms"] = rule.recorded_terms
            described["zone"] = rule.calendar.offsets(self._clock())
            if rule.follows_account:
                described["day"] = rule.calendar.billing_day
            if rule.granted:
                described["granted"] = rule.granted
        return described

    def expire_encodings(self) -> None:
        if abs(self._clock() - self._encoded_at) > _REENCODE_AFTER:
            self._admissions.clear()
            self._reserves.clear()
            self._adjustments.clear()
            self._adjustments_once.clear()
            self._encoded_at = self._clock()

    def admit(
        self,
        plan: Plan,
        subjects: tuple[str, ...],
        ticket: str,
        on_reply: OnReply,
        context: object,
    ) -> None:
        """Replies with each wait, remaining and reset; then the time, negated if refused."""
        if plan.base or plan.lease:
            leased = tuple(plan.lease.units) if plan.lease else ()
            kind, kept = (plan.base or plan, leased), len(plan.charges) <= _LONGEST_KEPT
            operation, prefixes = self._reserves[kind] if kept else self._encode_reserve(kind)
            ticket = _own_ticket(plan, ticket)
        else:
            operation, prefixes = self._admissions[plan]
        keys = []
        for prefix, index in prefixes:
            keys.append(prefix + subjects[index])
        self._channel.submit(operation, keys, ticket, on_reply, context)

    def adjustment(self, rule: Rule, subject: str, units: int, charged_at: int) -> Request:
        return self._adjustments[rule], [self.key(rule, subject)], f"[{units},{charged_at}]"

    def adjustment_once(
        self,
        batch: str,
        began: int,
        window: int,
        rule: Rule,
        subject: str,
        units: int,
        charged_at: int,
    ) -> Request:
        """It does nothing if the subject has been adjusted in this window of this batch."""
        keys = [self.key(rule, subject), self._batch_key(batch)]
        return self._adjustments_once[rule], keys, f"{window} [{units},{charged_at},{began}]"

    def finish_batch(self, batch: str) -> Answer:
        """Redis then remembers only that it has had all of it."""
        return self._channel.ask(_FINISH_BATCH, [self._batch_key(batch)], "")

    def _batch_key(self, batch: str) -> str:
        return f"{self._prefix.removesuffix('v1:')}v2:batch:{batch}"

    async def peek(self, plan: Plan, subjects: tuple[str, ...]) -> list[LimitStatus]:
        rules = [self._describe(*charge) for charge in plan.charges]
        keys = [*map(self.key, (rule for rule, _ in plan.charges), subjects)]
        operation = encode("peek", len(keys), _PEEK_WIDTH * len(keys), rules=rules)
        numbers = await self._channel.ask(operation, keys, "")
        statuses = []
        for index, (rule, _) in enumerate(plan.charges):
            wait, balance, reset, withheld, end = numbers[_PEEK_WIDTH * index :][:_PEEK_WIDTH]
            used = rule.capacity - withheld - balance
            statuses.append(LimitStatus(wait, max(0, balance), reset, used, withheld, end))
        return statuses

    def reset(self, rule: Rule, subject: str) -> Answer:
        operation = encode("reset", rule=self._describe(rule))
        return self._channel.ask(operation, [self.key(rule, subject)], "")

    def renew(self, key: str, ticket: str) -> None:
        self._channel.submit(_RENEW, (key,), ticket, _ignore, None)

    def release(
        self, key: str, ticket: str, on_reply: OnReply = _ignore, context: object = None
    ) -> None:
        self._channel.submit(_RELEASE, (key,), ticket, on_reply, context)

    def heartbeat(self) -> Answer:
        """Replies as leases.lua says, and then with the time."""
        member = self._members.entry(self._process)
        return self._channel.ask(_HEARTBEAT, self._members.keys, member)

    def leave(self) -> Answer:
        return self._channel.ask(_LEAVE, self._members.keys, self._process)

    def queue_key(self, pace: Pace, part: str) -> str:
        return f"{self._prefix}{pace.name}:queue:{part}"

    async def claim(
        self, pace: Pace, wanted: int, earliest: int, horizon: int, rank: int, load: int
    ) -> Claim:
        granted, delay, first, previous, pause, paused_by, _ = await self._ask_claim(
            pace, ticket := new_ticket(), wanted, earliest, horizon, rank, load
        )
        tickets = [f"{ticket}.{number}" for number in range(granted)]
        return Claim(pace, tickets, delay, first, previous, True, pause, paused_by)

    def _ask_claim(
        self,
        pace: Pace,
        ticket: str,
        wanted: int = 0,
        earliest: int = 0,
        horizon: int = 0,
        rank: int = 0,
        load: int = 0,
    ) -> Answer:
        operation = encode(
            "claim",
            keys=4,
            answers=6,
            ticketed=True,
            interval=pace.interval,
            in_flight=pace.in_flight,
            wanted=wanted,
            earliest=earliest,
            horizon=horizon,
            rank=rank,
            load=load,
            process=self._process,
        )
        keys = [self.queue_key(pace, part) for part in ("pace", "slots", "line", "pause")]
        return self._channel.ask(operation, keys, ticket)

    def pause(self, pace: Pace, length: int, caused_by: int) -> Answer:
        operation = encode("pause", length=length, caused_by=caused_by)
        return self._channel.ask(operation, [self.queue_key(pace, "pause")], "")

    def give_back(self, claim: Claim, used: int) -> Answer:
        pace = claim.pace
        if not claim.tickets:  # all that it holds is a place in the line
            return self._ask_claim(pace, new_ticket())
        operation = encode(
            "give_back",
            interval=pace.interval,
            last=claim.last_of(len(claim.tickets)),
            last_used=claim.last_of(used),
        )
        return self._channel.ask(operation, [self.queue_key(pace, "pace")], "")

    def note_served(self, subject: str, length: int) -> None:
        self._channel.submit(_SERVED, (self._served_key(subject),), str(length), _ignore, None)

    def ask_served(self, subject: str, then: Callable[[int], None]) -> None:
        self._channel.submit(_SERVED, (self._served_key(subject),), "0", _tell_served, then)

    def _served_key(self, subject: str) -> str:
        return f"{self._prefix}!served:{subject}"
