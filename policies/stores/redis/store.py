"""Names the keys, and words each operation for the script."""

import json
from typing import Any

from policies.model import SECOND, Claim, Pace, Plan, Rule, Standing
from policies.stores import Clock, new_ticket
from policies.stores.redis.channel import Channel, Reply

# In every key. It changes whenever a stored value's layout does.
FORMAT_VERSION = 1

# Worded operations hold a calendar's next boundaries, so they are not kept for long.
_REWORD_AFTER = 60 * SECOND

# Their states grow with the traffic, so they cannot be a field of the subject's hash.
_OWN_KEY = ("sliding_log", "slots")

Lease = tuple[str, str]  # a key and a ticket
# The operation; each key's stem, with which subject ends it; and the width of the reply.
_Admission = tuple[bytes, list[tuple[str, int]], int]


def _word(name: str, **details: Any) -> bytes:
    return json.dumps({"name": name, **details}, separators=(",", ":")).encode()


_BEAT, _RENEW, _RELEASE = map(_word, ("beat", "renew", "release"))


class RedisStore:
    """Each method joins the channel at once, so operations run in the order of the calls."""

    def __init__(self, channel: Channel, prefix: str, clock: Clock) -> None:
        self._process = new_ticket()
        self._channel = channel
        # The braces are a cluster's hash tag: one slot for all keys keeps a decision atomic.
        self._prefix = f"{prefix}:{{{prefix}}}:v{FORMAT_VERSION}:"
        self._clock = clock
        self._admissions: dict[Plan, _Admission] = {}
        self._corrections: dict[Rule, bytes] = {}
        self._worded_at = clock()

    def key(self, rule: Rule, subject: str) -> str:
        """The subject's hash, or else the bucket's own key."""
        family = f"{rule.family}:" if rule.algorithm in _OWN_KEY else ""
        return f"{self._prefix}{family}{subject}"

    def _learn(self, plan: Plan) -> _Admission:
        groups: dict[str, list[dict[str, Any]]] = {}
        for place, (rule, cost) in enumerate(plan.charges):
            group = groups.setdefault(rule.family if rule.algorithm in _OWN_KEY else rule.per, [])
            group.append({**self._describe(rule, cost), "place": place})
        operation = _word("admit", groups=[*groups.values()], holds_slots=bool(plan.slots))
        places = [group[0]["place"] for group in groups.values()]
        stems = [(self.key(plan.charges[place].rule, ""), place) for place in places]
        self._admissions[plan] = admission = operation, stems, 3 * len(plan.charges) + 1
        return admission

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
            described["cost"] = cost
        if rule.algorithm == "sliding_window":
            described["slices"] = rule.slices
        if rule.shadow:
            described["shadow"] = True
        if rule.calendar:
            # Redis picks among these by its own clock, which may be a whole period off ours.
            start, end = rule.calendar.period_at(self._clock())
            described["boundaries"] = [start, end, rule.window_end(end)]
        return described

    def age_wording(self) -> None:
        if abs(self._clock() - self._worded_at) > _REWORD_AFTER:
            self._admissions.clear()
            self._corrections.clear()
            self._worded_at = self._clock()

    def admit(self, plan: Plan, subjects: tuple[str, ...], ticket: str) -> Reply:
        """Replies with the figures, then the time, negated if the request is refused."""
        operation, stems, width = self._admissions.get(plan) or self._learn(plan)
        keys = [stem + subjects[place] for stem, place in stems]
        return self._channel.submit(operation, ticket, keys, width)

    def correct(self, rule: Rule, subject: str, units: int, charged_at: int) -> Reply:
        if rule not in self._corrections:
            self._corrections[rule] = _word("correct", rule=self._describe(rule))
        return self._channel.submit(
            self._corrections[rule], f"{units} {charged_at}", [self.key(rule, subject)]
        )

    async def peek(self, plan: Plan, subjects: tuple[str, ...]) -> list[Standing]:
        operation = _word("peek", rules=[self._describe(*charge) for charge in plan.charges])
        keys = [*map(self.key, (rule for rule, _ in plan.charges), subjects)]
        numbers = await self._channel.submit(operation, "", keys, 3 * len(keys))
        return [Standing(*numbers[i : i + 3]) for i in range(0, len(numbers), 3)]

    def reset(self, rule: Rule, subject: str) -> Reply:
        operation = _word("reset", rule=self._describe(rule))
        return self._channel.submit(operation, "", [self.key(rule, subject)])

    def renew(self, lease: Lease) -> Reply:
        return self._channel.submit(_RENEW, lease[1], lease[:1])

    def release(self, lease: Lease) -> Reply:
        return self._channel.submit(_RELEASE, lease[1], lease[:1])

    def beat(self) -> Reply:
        """Replies with the number of processes alive, and this one's place among them."""
        return self._channel.submit(_BEAT, self._process, [self._prefix + "processes"], 2)

    def leave(self) -> Reply:
        return self.release((self._prefix + "processes", self._process))

    def queue_key(self, pace: Pace, part: str) -> str:
        return f"{self._prefix}{pace.name}:queue:{part}"

    async def claim(self, pace: Pace, wanted: int, earliest: int) -> Claim:
        granted, delay, first, previous = await self._ask_claim(
            pace, wanted, earliest, ticket := new_ticket()
        )
        tickets = [f"{ticket}.{number}" for number in range(granted)]
        return Claim(pace, tickets, delay, first, previous, shared=True)

    def _ask_claim(self, pace: Pace, wanted: int, earliest: int, ticket: str) -> Reply:
        operation = _word(
            "claim",
            interval=pace.interval,
            in_flight=pace.in_flight,
            wanted=wanted,
            earliest=earliest,
            process=self._process,
        )
        keys = [self.queue_key(pace, part) for part in ("pace", "slots", "line")]
        return self._channel.submit(operation, ticket, keys, 4)

    def give_back(self, claim: Claim, used: int) -> Reply:
        pace = claim.pace
        if not claim.tickets:  # all that it holds is a place in the line
            return self._ask_claim(pace, 0, 0, new_ticket())
        operation = _word(
            "give_back",
            interval=pace.interval,
            last=claim.last_of(len(claim.tickets)),
            last_used=claim.last_of(used),
        )
        return self._channel.submit(operation, "", [self.queue_key(pace, "pace")])
