"""The record of quotas as the file's limits and clients give it meaning."""

import asyncio
import contextlib
from datetime import UTC, datetime
from functools import lru_cache
from typing import NamedTuple, cast
from urllib.parse import unquote
from zoneinfo import ZoneInfo

from gateway.config.limits import DEFAULT_TIER
from gateway.identity.caller import Client
from gateway.limiter.limiter import Limiter
from gateway.subjects import client_subject
from policies.changes.follower import Follower
from policies.changes.model import Change
from policies.model import SECOND, QuotaTerms, Rule, StoreUnavailable
from policies.periods import Calendar, Unit
from policies.stores import wall_clock
from policies.stores.ledger import FOREVER, Cursor, Entry, Ledger, Origins, decode_terms

_DAY = 86_400 * SECOND
# Completing the record reads every key, so it leaves Redis mostly to requests.
_PAUSE_AFTER_PAGE = 0.01
_PAUSE_AFTER_ALL = 3.0

Month = tuple[int, int]  # with its year first


class Row(NamedTuple):
    """One line of the export."""

    family: str
    subject: str
    period_start: str
    period_end: str
    tier: str
    used: int
    allowance: int | None
    in_dollars: bool
    counted: int  # against the allowance, which leaves out use before a reset


def _ends(month: Month | None) -> tuple[int, int]:
    """Between which times the present periods end, or those that began in this month."""
    if not month:
        return wall_clock(), FOREVER
    first = int(datetime(*month, 1, tzinfo=UTC).timestamp()) * SECOND
    return first, first + 63 * _DAY  # two months, and any time zone


async def count_rows(limiter: Limiter, month: Month | None) -> int:
    """Roughly."""
    ledger = limiter.store.ledger
    return await ledger.count(*_ends(month)) if ledger else 0


async def read_rows(
    limiter: Limiter, month: Month | None, cursor: Cursor
) -> tuple[list[Row], Cursor]:
    if not (ledger := limiter.store.ledger):
        return [], None
    entries, cursor = await ledger.read(*_ends(month), cursor)
    rows, now = [], wall_clock()
    wanted = f"{month[0]:04}-{month[1]:02}" if month else ""
    for entry in filter(_is_usage, entries):
        terms = decode_terms(entry.terms) if entry.terms else None
        # An open period follows the file and the overrides as they are now.
        if entry.end > now and (rule := _rule_now(limiter, entry, terms)):
            terms = rule.terms
        if terms and (not entry.terms or entry.has_begun(now)):
            start, end = _period(entry.family.rpartition("-")[2], *terms[3:], entry.end)
            if start.startswith(wanted):
                tier, allowance, in_dollars = terms[:3]
                numbers = entry.total, allowance, in_dollars, entry.used
                rows.append(Row(entry.family, entry.subject, start, end, tier, *numbers))
    return rows, cursor


def _is_usage(entry: Entry) -> bool:
    """A name with "!" is not a limit's: it notes that an event has been sent."""
    return entry.total > 0 and "!" not in entry.limit


@lru_cache(maxsize=1024)
def _period(unit: str, timezone: str, billing_day: int, end: int) -> tuple[str, str]:
    """In the quota's own time zone."""
    start = Calendar(cast(Unit, unit), timezone, billing_day).start_before(end)
    times = (datetime.fromtimestamp(time // SECOND, ZoneInfo(timezone)) for time in (start, end))
    first, last = (time.isoformat().replace("+00:00", "Z") for time in times)
    return first, last


def _client_name(subject: str) -> str | None:
    for part in subject.split("|"):
        if part[:1] == "@":
            return unquote(part[1:].partition("/")[0], errors="surrogatepass")
    return None


def _rule_now(limiter: Limiter, entry: Entry, terms: QuotaTerms | None) -> Rule | None:
    """The rule that the subject's next request would meet, as far as that can be known."""
    name, client = _client_name(entry.subject), None
    if entry.limit not in limiter.settings.limits or (terms and name is None):
        return None
    if name is not None:
        tier, day = (terms.tier, terms.billing_day) if terms else (DEFAULT_TIER, 1)
        if limiter.config.listed(name):
            client = limiter.authenticator.client(name, tier)
        else:
            client = Client(name, tier, day, bool(terms) or _may_be_vouched_for(limiter, name))
    met = limiter.router.allowances(client, [entry.limit]).met
    if met and met[0].rule.family == entry.family:
        return met[0].rule
    limit = limiter.settings.limits[entry.limit]
    return limit.rule(entry.limit, limit) if limit.quota and not terms else None


def _may_be_vouched_for(limiter: Limiter, name: str) -> bool:
    is_any_key = limiter.settings.keys.unlisted == "accept" and name.startswith("key-")
    return bool(limiter.authenticator.providers) and not is_any_key


async def complete_record(limiter: Limiter) -> None:
    """Put on record what has only been counted for verified clients.

    This runs once for each store, as the migration from 0.1.0, and again if a write is missed.
    """
    ledger = limiter.store.ledger
    if not (ledger and any(limit.billable for limit in limiter.settings.limits.values())):
        return
    with contextlib.suppress(StoreUnavailable):
        if await ledger.is_behind():
            cursor = await _record_page(limiter, ledger, None)
            while cursor:
                await asyncio.sleep(_PAUSE_AFTER_PAGE)
                cursor = await _record_page(limiter, ledger, cursor)
            await ledger.mark_caught_up()
            await asyncio.sleep(_PAUSE_AFTER_ALL)


async def _record_page(limiter: Limiter, ledger: Ledger, cursor: Cursor) -> Cursor:
    entries, cursor = await ledger.read(*_ends(None), cursor)
    await ledger.merge(
        [
            entry._replace(used=0, extra=0, terms=rule.recorded_terms)
            for entry in entries
            if not entry.terms and (rule := _rule_now(limiter, entry, None))
            if rule.recorded
        ]
    )
    return cursor


# For backups


async def read_entries(limiter: Limiter, cursor: Cursor) -> tuple[list[Entry], Cursor]:
    if not (ledger := limiter.store.ledger):
        return [], None
    entries, cursor = await ledger.read(0, FOREVER, cursor)
    return list(filter(_is_usage, entries)), cursor


async def merge_entries(limiter: Limiter, entries: list[Entry], origin: str) -> None:
    assert limiter.store.ledger
    await limiter.store.ledger.merge(entries, origin)
    if limiter.authenticator.providers:
        await _restore_tiers(limiter.store.ledger, entries)


async def _restore_tiers(ledger: Ledger, entries: list[Entry]) -> None:
    """An open period has the tier that a token or the lookup last gave. One known here stands."""
    now = wall_clock()
    tiers = {
        client_subject(name): decode_terms(entry.terms).tier
        for entry in entries
        if entry.terms and entry.end > now and (name := _client_name(entry.subject))
    }
    known = await asyncio.gather(*map(ledger.tier_of, tiers))
    for (subject, tier), ours in zip(tiers.items(), known, strict=True):
        if not ours:
            ledger.note_tier(subject, tier)


async def lifted_versions(limiter: Limiter, follower: Follower, changes: list[Change]) -> set[str]:
    return await follower.store.lifted([change.version for change in changes])


async def origins(limiter: Limiter, more: Origins) -> Origins:
    """Empty if quotas are stored nowhere."""
    ledger = limiter.store.ledger
    return await ledger.origins(more) if ledger else {}
