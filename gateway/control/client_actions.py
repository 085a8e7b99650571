"""What an operator does about one client's account: its plan, and corrections to its usage."""

import contextlib

from gateway.config.advice import named_tiers
from gateway.config.limits import ANONYMOUS, DEFAULT_TIER
from gateway.config.values import suggest
from gateway.control.actor import Actor
from gateway.control.change_list import BadChange, Shown, timestamp
from gateway.control.names import UNKNOWN_CLIENT, named_client, refuse_unlisted_key
from gateway.control.override_actions import limit_named, parse_units
from gateway.control.subject_usage import find_client
from gateway.limiter.limiter import Limiter
from gateway.limiter.usage import amount
from gateway.subjects import display
from policies.accounts import NO_ACCOUNT, owner_of
from policies.changes.follower import Edit, Follower
from policies.changes.model import FOREVER, PLAN_DAY, PLAN_TIER, Change, change_id
from policies.model import Charge, Plan, Rule, StoreUnavailable, Verdict
from policies.stores.ledger import Ledger


async def plan_of(limiter: Limiter, who: str) -> Shown:
    """Each part, with where it comes from."""
    subject, ledger = named_client(limiter, who), limiter.store.ledger
    name, now = display(subject), limiter.changes.now()
    (account,) = await ledger.accounts([subject]) if ledger else (NO_ACCOUNT,)
    stored = {c.limit: c for c in limiter.changes.in_force(subject, now) if c.kind == "plan"}
    tier, day = stored.get(PLAN_TIER), stored.get(PLAN_DAY)
    _, listed_tier, listed_day, _ = limiter.config.listed(name) or (None,) * 4
    client = await find_client(limiter, name)
    given = account.tier or (client and client.tier != DEFAULT_TIER and client.tier)
    tiers = {
        "stored": tier and tier.number,
        "listing": listed_tier,
        "token or lookup": given,
        "default": DEFAULT_TIER,
    }
    # With a lookup service, an account keeps its last day until something gives it another.
    has_lookup, last_day = limiter.authenticator.lookup, account.days[-1][1] if account.days else 1
    days = {
        "stored": day and day.amount,
        "listing": listed_day,
        "lookup": has_lookup and account.day,
        "account": has_lookup and last_day != 1 and last_day,
        "default": 1,
    }
    tier_from, day_from = (next(key for key in each if each[key]) for each in (tiers, days))
    return {
        "client": name,
        "known": bool(client),
        "tier": tiers[tier_from],
        "tier_from": tier_from,
        "tier_until": timestamp(tier.end) if tier and tier.end != FOREVER else None,
        "billing_day": days[day_from],
        "billing_day_from": day_from,
    }


async def set_plan(
    limiter: Limiter,
    follower: Follower,
    actor: Actor,
    who: str,
    tier: str | None,
    day: int | None,
    length: int,
    reason: str,
) -> None:
    """A `length` of 0 is for ever. A part that is not given stays as it is."""
    subject, now = named_client(limiter, who), limiter.changes.now()
    await refuse_unlisted_key(limiter, who)
    known = sorted(
        {DEFAULT_TIER, *limiter.config.tiers, *named_tiers(limiter.config)} - {ANONYMOUS}
    )
    if tier and tier not in known:
        problem = f"the file names no such tier: {suggest(tier, known)}it has {', '.join(known)}"
        raise BadChange(problem)
    end = now + length if length else FOREVER
    parts = [Change("plan", PLAN_TIER, subject, now, end, reason, number=tier)] if tier else []
    parts += [Change("plan", PLAN_DAY, subject, now, reason=reason, amount=day)] if day else []
    await follower.edit({part.id: _becomes(part) for part in parts})
    until = timestamp(end) if length else None
    fields = {"client": display(subject), "tier": tier, "billing_day": day, "until": until}
    actor.log("plan_set", {**fields, "reason": reason})


def _becomes(change: Change | None) -> Edit:
    return lambda _: change


async def clear_plan(limiter: Limiter, follower: Follower, actor: Actor, who: str) -> bool:
    """Returns whether any part was in force."""
    subject = named_client(limiter, who)
    ids = (change_id("plan", part, subject) for part in (PLAN_TIER, PLAN_DAY))
    outcomes = await follower.edit(dict.fromkeys(ids, _becomes(None)))
    if cleared := any(old and old.end > limiter.changes.now() for old, _ in outcomes):
        actor.log("plan_cleared", {"client": display(subject)})
    return cleared


async def adjust(
    limiter: Limiter, follower: Follower, actor: Actor, who: str, name: str, text: str, reason: str
) -> Shown:
    """`text` is the units to add to the open period, or with "-" in front to take from it."""
    limit, ledger = limit_named(limiter, name), limiter.store.ledger
    if not (limit.billable and limit.per_client and ledger):
        raise BadChange(f"{name} is not a quota per client or key, so nothing is billed from it")
    is_down = text.startswith(("-", "\N{MINUS SIGN}"))
    units = parse_units(limit, text[1:] if is_down else text.removeprefix("+"), "an adjustment")
    if not (client := await find_client(limiter, who)):
        raise BadChange(UNKNOWN_CLIENT)
    subjects = limiter.router.extractors[name].named(who, client)
    if not subjects or (who == client.name and len(limit.per) > 1):
        per = " and ".join(map(str, limit.per))
        raise BadChange(f"{name} counts by {per}, so name one subject, as `gateway usage` lists it")
    rule = limiter.router.rule_at(client, name, limiter.changes.now())
    totals = {subject: await _used(limiter, ledger, rule, subject) for subject in subjects}
    subject = max(totals, key=totals.__getitem__)
    if is_down and units > totals[subject]:
        used = amount(totals[subject], rule.in_dollars)
        raise BadChange(
            f"it has used only {used} in the open period; for a period that has ended,"
            " credit the invoice in your billing system"
        )
    units = -units if is_down else units
    # Sent like a request's settlement, so it is applied exactly once even if the store fails now.
    plan, after = Plan([Charge(rule, 0)]), totals[subject] + units
    limiter.store.settle(Verdict(plan, (subject,), True, at=ledger.now(), shared=True), [units])
    with contextlib.suppress(StoreUnavailable):
        after = await _used(limiter, ledger, rule, subject)
    shown: Shown = {"subject": display(subject), "limit": name, "reason": reason}
    shown |= {"units": amount(units, rule.in_dollars), "used": amount(after, rule.in_dollars)}
    actor.log("adjusted", shown)
    return shown | {"money": True} if rule.in_dollars else shown


async def _used(limiter: Limiter, ledger: Ledger, rule: Rule, subject: str) -> int:
    """As the export has it, which includes what was used before a reset."""
    (status,) = await limiter.store.peek(Plan([Charge(rule, 0)]), (subject,))
    entries = await ledger.entries_of(owner_of(subject), ledger.now(), FOREVER)
    own = (entry.total for entry in entries if entry[:2] == (rule.family, subject))
    return next(own, status.used)


async def forget_refusals(limiter: Limiter) -> None:
    limiter.store.forget_refusals()
