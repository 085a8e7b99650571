"""How an allowance is reported, to a client itself or to the operator."""

import math
from datetime import UTC, datetime, timedelta
from typing import Any

from gateway.identity.caller import Caller
from gateway.limiter.limiter import Limiter
from gateway.rules.limit_set import MetLimit
from policies.model import SECOND, LimitStatus
from policies.rates import DOLLAR

Usage = dict[str, Any]


async def own_usage(limiter: Limiter, caller: Caller) -> Usage:
    reasons, limits, client = limiter.router.reasons(caller), limiter.settings.limits, caller.client
    names = [name for name in limits if not limits[name].shadow and reasons[name] != "unless"]
    allowances, subjects = limiter.router.allowances(client, names).for_each_subject(caller)
    statuses = await limiter.store.peek(allowances.plan, subjects) if subjects else []
    # Of a limit's several subjects, the most used is written last.
    by_use = sorted(zip(allowances.met, statuses, strict=True), key=lambda pair: pair[1].used)
    usage = {met.rule.limit: describe(met, status) for met, status in by_use}
    return {
        "client": client.name if client else None,
        "tier": client.tier if client else allowances.tier,
        "limits": {
            met.rule.limit: usage[met.rule.limit]
            for met in allowances.met
            if not met.rule.unlimited
        },
    }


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
