"""What an operator does about one client's numbers: overrides and grants."""

from gateway.config.limits import DEFAULT_TIER, Limit, Numbers
from gateway.config.values import suggest
from gateway.control.actor import Actor
from gateway.control.change_list import BadChange, Shown, newest, shortening, show, timestamp
from gateway.control.names import named_client, refuse_unlisted_key
from gateway.control.subject_usage import client_named
from gateway.identity.caller import Client
from gateway.limiter.limiter import Limiter
from gateway.rules.overrides import numbers_of, parse_numbers
from gateway.subjects import display
from policies.changes.follower import Follower
from policies.changes.model import FOREVER, Change, Kind, Part, change_id
from policies.model import MAX_UNITS, Charge, Plan
from policies.rates import Dollars, parse_amount
from policies.stores import admit

_MOST_PARTS = 100  # of one grant. Older ones still count, and the audit trail has them


def limit_named(limiter: Limiter, name: str) -> Limit:
    limits = limiter.settings.limits
    if name not in limits:
        known = ", ".join(limits) or "none"
        raise BadChange(f"no limit has that name: {suggest(name, limits)}the limits are {known}")
    return limits[name]


def _in_file(limiter: Limiter, client: Client, name: str) -> Numbers | None:
    tier = limiter.router.allowances(client, []).tier
    return limiter.router.numbers(name, tier, client.terms)


def _show(limiter: Limiter, change: Change) -> Shown:
    limit = limiter.settings.limits.get(change.limit)
    in_units = Dollars if limit and limit.in_dollars else int
    fields: Shown = {"client": display(change.subject), "limit": change.limit}
    if change.kind == "grant":
        parts = _parts(change)
        fields |= {"units": change.amount, "amount": str(in_units(change.amount))}
        fields["parts"] = [
            {"amount": str(in_units(units)), "reason": reason, "since": timestamp(time)}
            for _, time, units, reason in parts
        ]
        reasons = dict.fromkeys(part.reason for part in parts if part.reason)
        change = change._replace(reason="; ".join(reasons))
    else:
        fields |= {"number": change.number, "burst": change.amount or None}
    return show(change, **fields, problem=_problem(change, limit))


def _parts(grant: Change) -> list[Part]:
    """The grants that it adds up, oldest first. Those not stored singly are shown as one."""
    if (rest := grant.amount - sum(part.units for part in grant.parts)) <= 0:
        return list(grant.parts)
    if not grant.parts:  # stored by 0.2.0
        return [Part("", grant.start, rest, grant.reason)]
    return [Part("", grant.parts[0].time, rest, "earlier grants"), *grant.parts]


def _problem(change: Change, limit: Limit | None) -> str | None:
    """Why it has no effect, now that the file has been edited."""
    if not limit:
        return "the file no longer has this limit"
    if change.kind == "grant":
        return None if limit.quota and limit.per_client else "this is no longer a client's quota"
    try:
        numbers_of(change, limit)
    except ValueError as error:
        return f"it no longer fits the limit: {error}"
    return None


async def listing(limiter: Limiter, follower: Follower, who: str, most: int) -> Shown:
    subject = who and named_client(limiter, who)
    total, changes = await newest(
        limiter,
        lambda each: each.kind in ("override", "grant") and subject in ("", each.subject),
        most,
    )
    return {"total": total} | {
        f"{kind}s": [_show(limiter, each) for each in changes if each.kind == kind]
        for kind in ("override", "grant")
    }


async def override(
    limiter: Limiter,
    follower: Follower,
    actor: Actor,
    who: str,
    name: str,
    number: str,
    burst: str | None,
    length: int,
    reason: str,
) -> tuple[Shown, str | None]:
    """A `length` of 0 is for ever. It replaces any earlier override, and may warn."""
    subject, limit = named_client(limiter, who), limit_named(limiter, name)
    await refuse_unlisted_key(limiter, who)
    try:
        numbers = parse_numbers(limit, number.strip(), burst)
    except ValueError as error:
        problem = f"{name} is {limit} in the file, and cannot have that number: {error}"
        raise BadChange(problem) from None
    if numbers:
        client = await client_named(limiter, who) or Client(who, DEFAULT_TIER)
        _require_same_bucket(limiter, client, name, numbers)
    now = limiter.changes.now()
    end = now + length if length else FOREVER
    amount = int(numbers.burst or 0) if numbers else 0
    new = Change("override", name, subject, now, end, reason, amount, _number(numbers))
    ((old, _),) = await follower.edit({new.id: lambda _: new})
    actor.log("overridden", _show(limiter, new))
    return _show(limiter, new), shortening(old, new)


def _number(numbers: Numbers | None) -> str:
    if not numbers:
        return "unlimited"
    return str(numbers.in_flight or numbers.model_copy(update={"burst": None}))


def _require_same_bucket(limiter: Limiter, client: Client, name: str, numbers: Numbers) -> None:
    """A quota or window of another length is counted apart, so the units used would be lost."""
    limit = limiter.settings.limits[name]
    in_file = _in_file(limiter, client, name)
    if in_file and limit.rule(name, in_file).family != limit.rule(name, numbers).family:
        raise BadChange(
            f"the file gives this client {in_file}; write the new number for the same period,"
            " so that what it has used is kept"
        )


async def grant(
    limiter: Limiter,
    follower: Follower,
    actor: Actor,
    who: str,
    name: str,
    units: int | str,
    reason: str,
) -> Shown:
    """Grants in one period add up, and each keeps its reason. One call is added only once."""
    subject, limit = named_client(limiter, who), limit_named(limiter, name)
    await refuse_unlisted_key(limiter, who)
    if not (limit.quota and limit.per_client):
        raise BadChange(f"{name} is not a quota per client or key; for a rate use an override")
    amount = parse_units(limit, str(units).strip(), "a grant")
    client = await client_named(limiter, who)
    if not client and _periods_differ(limit, name):
        raise BadChange(
            f"the period of {name} depends on the tier, and this client's is not known;"
            " check its spelling, or grant after its first request"
        )
    is_known, client = bool(client), client or limiter.authenticator.client(who)
    overridden = (met.numbers for met in limiter.router.allowances(client, [name]).met)
    if not (numbers := _in_file(limiter, client, name) or next(overridden, None)):
        raise BadChange(f"the file makes {name} unlimited for this client")
    rule = limit.rule(name, numbers, client.billing_day, verified=client.terms.verified)
    now, plan = limiter.changes.now(), Plan([Charge(rule, 0)])
    end = rule.window_end(now)
    if rule.follows_account:
        if is_known:  # this opens the period, so that a new billing day leaves its end alone
            await admit(limiter.store, plan, (subject,))
        end = (await limiter.store.peek(plan, (subject,)))[0].period_end

    def add(stored: Change | None) -> Change:
        earlier = _parts(stored) if stored and stored.end > now else []
        if stored and any(part.call == actor.call for part in stored.parts):
            return stored
        parts = (*earlier, Part(actor.call, now, amount, reason))
        total = min(sum(part.units for part in parts), MAX_UNITS)
        return Change("grant", name, subject, now, end, reason, total, parts=parts[-_MOST_PARTS:])

    ((_, new),) = await follower.edit({change_id("grant", name, subject): add})
    assert new
    shown = _show(limiter, new)
    actor.log("granted", shown | {"added": units, "reason": reason, "parts": None})
    return shown


def _periods_differ(limit: Limit, name: str) -> bool:
    return len({limit.rule(name, each).family for each in (limit, *limit.tiers.values())}) > 1


def parse_units(limit: Limit, text: str, what: str) -> int:
    if limit.in_dollars and "$" not in text:
        raise BadChange("this quota is in dollars: write $50, or in a shell '$50'")
    if "$" in text and not limit.in_dollars:
        raise BadChange("this quota is not in dollars: write a whole number of units")
    try:
        amount = parse_amount(text)
    except ValueError as error:
        kind = "an amount of dollars" if limit.in_dollars else "a whole number of units"
        raise BadChange(f"{what} is {kind}: {error}") from None
    if limit.in_dollars and not amount:
        raise BadChange(f"{what} is more than $0")
    if not 1 <= amount <= MAX_UNITS:
        raise BadChange(f"{what} is a whole number of units, from 1 to {MAX_UNITS:,}")
    return amount


async def clear(
    limiter: Limiter, follower: Follower, actor: Actor, who: str, name: str, kind: Kind
) -> list[Shown]:
    id = change_id(kind, name.replace(" ", "_"), named_client(limiter, who))
    ((old, _),) = await follower.edit({id: lambda _: None})
    if not old or old.end <= limiter.changes.now():
        return []
    actor.log(f"{kind}_cleared", shown := _show(limiter, old))
    return [shown]
