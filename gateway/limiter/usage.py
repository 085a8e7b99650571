"""How an allowance is reported, to a client itself or to the operator."""

import math
from datetime import UTC, datetime, timedelta
from typing import Any

from gateway.identity.caller import Caller
from gateway.limiter.limiter import Limiter
from gateway.limiter.own_subjects import own_subjects
from gateway.rules.limit_set import MetLimit
from gateway.subjects import display
from policies.model import SECOND, Charge, LimitStatus, Plan
from policies.rates import DOLLAR

Usage = dict[str, Any]

_SUBJECTS_SHOWN = 100


async def own_usage(limiter: Limiter, caller: Caller) -> Usage:
    limits, client = limiter.settings.limits, caller.client
    names = [name for name in limiter.router.limits_of(caller) if not limits[name].shadow]
    allowances = limiter.router.allowances(client, names)
    shown = [met for met in allowances.met if not met.rule.unlimited]
    is_compound = any(met.limit.per_client and len(met.limit.per) > 1 for met in shown)
    known = await limiter.state.subjects.find(client.subject) if client and is_compound else []
    found = [(met, *own_subjects(met, caller, known)) for met in shown]
    plan = Plan(
        [
            Charge(met.rule, met.cost * (not met.rule.charged_after))
            for met, own, _ in found
            for _ in own
        ]
    )
    subjects = tuple(subject for _, own, _ in found for subject in own)
    statuses = iter(await limiter.store.peek(plan, subjects) if subjects else [])
    return {
        "client": client.name if client else None,
        "tier": client.tier if client else allowances.tier,
        "limits": {
            met.rule.limit: describe_most_used(met, own, [next(statuses) for _ in own], lists)
            for met, own, lists in found
            if own
        },
    }


def describe_most_used(
    met: MetLimit, subjects: list[str], statuses: list[LimitStatus], lists: bool
) -> Usage:
    """With `lists`, those of the subjects that have used most follow."""
    ranked = sorted(zip(subjects, statuses, strict=True), key=lambda pair: -pair[1].used)
    usage = describe(met, ranked[0][1])
    if lists:
        usage["subjects"] = [
            {"subject": display(subject), "used": each["used"], "remaining": each["remaining"]}
            for subject, status in ranked[:_SUBJECTS_SHOWN]
            if (each := describe(met, status))["used"]
        ]
    return usage


def amount(units: int | None, in_dollars: bool) -> float | None:
    return units / DOLLAR if in_dollars and units is not None else units


def describe(met: MetLimit, status: LimitStatus) -> Usage:
    rule, money, now = met.rule, met.limit.in_dollars, datetime.now(UTC)
    reset = status.reset
    if rule.calendar and not reset:  # an untouched quota still has a date
        epoch = int(now.timestamp() * SECOND)
        reset = (status.period_end or rule.window_end(epoch)) - epoch
    resets_at = now + timedelta(microseconds=reset + SECOND // 2)
    flags = {
        "shadow": rule.shadow,
        "quota": rule.calendar,
        "money": money,
        "unlimited": rule.unlimited,
    }
    return {
        "policy": str(met.numbers or "unlimited"),
        "limit": amount(None if rule.unlimited else rule.capacity - status.withheld, money),
        "used": amount(status.used, money),
        "remaining": amount(None if rule.unlimited else status.remaining, money),
        "reset_seconds": math.ceil(reset / SECOND),
        "resets_at": resets_at.strftime("%Y-%m-%dT%H:%M:%SZ"),
        "retry_after_seconds": math.ceil(status.wait / SECOND),
    } | {flag: True for flag, is_set in flags.items() if is_set}
