"""Brings usage onto the record from a backup or an earlier release, and reads it for a backup."""

import asyncio
import contextlib

from gateway.control import terms
from gateway.control.record import is_usage
from gateway.limiter.limiter import Limiter
from policies.accounts import Account, owner_of
from policies.changes.follower import Follower
from policies.changes.model import Change
from policies.model import StoreUnavailable
from policies.stores.ledger import FOREVER, Cursor, Entry, Ledger, Origins, decode_terms

# Completing the record reads every key, so it leaves Redis mostly to requests.
_PAUSE_AFTER_PAGE = 0.01
_PAUSE_AFTER_ALL = 3.0


async def complete_record(limiter: Limiter) -> None:
    """Put on record what has only been counted for verified clients, and give them accounts.

    This runs once for each store, as the migration, and again if a write is missed.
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
    entries, cursor = await ledger.read(ledger.now(), FOREVER, cursor)
    missing = [
        entry._replace(used=0, extra=0, terms=rule.recorded_terms)
        for entry in entries
        if not entry.terms and (rule := terms.unrecorded_rule(limiter, entry))
        if rule.recorded
    ]
    await ledger.merge(missing)
    recorded = [entry for entry in entries if entry.terms]
    await ledger.set_terms(
        recorded, [entry.terms for entry in recorded]
    )  # this indexes them by client
    recorded += missing
    await terms.adopt_periods(ledger, recorded, await terms.accounts_of(ledger, recorded))
    return cursor


async def read_entries(limiter: Limiter, cursor: Cursor) -> tuple[list[Entry], Cursor]:
    if not (ledger := limiter.store.ledger):
        return [], None
    entries, cursor = await ledger.read(0, FOREVER, cursor)
    return list(filter(is_usage, entries)), cursor


async def read_accounts(limiter: Limiter, cursor: Cursor) -> tuple[dict[str, Account], Cursor]:
    ledger = limiter.store.ledger
    return await ledger.read_accounts(cursor) if ledger else ({}, None)


async def merge_accounts(limiter: Limiter, accounts: dict[str, Account]) -> None:
    if ledger := limiter.store.ledger:
        await ledger.merge_accounts(accounts)


async def merge_entries(
    limiter: Limiter, entries: list[Entry], origin: str, has_accounts: bool, saved_at: int = 0
) -> None:
    """After the backup's accounts. A period that has ended keeps its terms, and has no event."""
    ledger = limiter.store.ledger
    assert ledger
    now, accounts = ledger.now(), await terms.accounts_of(ledger, entries)
    recorded = [pair for pair in zip(entries, accounts, strict=True) if pair[0].terms]
    await terms.adopt_periods(ledger, [each for each, _ in recorded], [a for _, a in recorded])
    if not has_accounts and limiter.authenticator.providers:
        # An open period has the tier that a token or the lookup last gave.
        await ledger.merge_accounts(
            {
                owner_of(entry.subject): Account(tiers=((0, decode_terms(entry.terms).tier),))
                for entry, account in recorded
                if entry.end > now and not account.tiers
            }
        )
    await ledger.merge(
        [
            entry._replace(
                terms=terms.as_recorded(entry, account)._replace(announced=True).encode()
            )
            if entry.terms and entry.end <= now
            else entry
            for entry, account in zip(entries, accounts, strict=True)
        ],
        origin,
        saved_at,
    )


async def lifted_versions(limiter: Limiter, follower: Follower, changes: list[Change]) -> set[str]:
    return await follower.store.lifted([change.version for change in changes])


async def origins(limiter: Limiter, more: Origins) -> Origins:
    """Empty if quotas are stored nowhere."""
    ledger = limiter.store.ledger
    return await ledger.origins(more) if ledger else {}
