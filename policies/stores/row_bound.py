"""Bounds a client's rows in the quota file. ledger.lua does the same in Redis.

A client can make up the parts of a compound subject. Past the bound such a subject's row has no
terms, so it goes with its period, and the record has its units in the client's "(other)" row.
"""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace

from policies import accounts
from policies.stores.journal import Journal, Period
from policies.stores.ledger import Entry

MAX_ROWS = 10_000  # of one client, limit and period
OTHER = "|(other)"

SCHEMA = """
    CREATE TABLE IF NOT EXISTS row_counts (
        ends_us INTEGER, family TEXT, subject TEXT, rows INTEGER,
        PRIMARY KEY (ends_us, family, subject)
    ) WITHOUT ROWID;
"""


def is_bounded(subject: str) -> bool:
    return "|" in subject and not subject.endswith(OTHER)


def owner_of(period: Period) -> Period:
    """The same period, with the client's part of the subject, or else with its first part."""
    end, family, subject = period
    return end, family, accounts.owner_of(subject)


def bound(
    journal: Journal, stored: Mapping[Period, Entry], rows: Counter[Period], now: int
) -> Journal:
    """The journal as it is to be written.

    `stored` has the bounded subjects' entries so far. `rows`, by owner, is brought up to date.
    """
    counts, extras = journal.counts.copy(), journal.extras.copy()
    late, new_rows = journal.late.copy(), journal.new_rows.copy()
    for period in {**counts, **extras, **late}:
        if not is_bounded(period[2]):
            continue
        owner = owner_of(period)
        before = stored.get(period) or Entry(period[1], period[2], period[0], 0, 0, "")
        stamp, used, terms = counts.get(period, (now, before.used, ""))
        terms = terms or new_rows.get(period, "")
        extra = before.extra + extras[period]
        is_empty = used + extra == 0 and (used == 0 or period[0] <= now)
        is_empty = is_empty and not before.late + late[period]
        if rows[owner] < MAX_ROWS:
            had, has = bool(before.terms), bool(before.terms or terms) and not is_empty
            rows[owner] = max(0, rows[owner] + has - had)
        elif not before.terms:  # the count stays full, so no subject is counted twice
            other = *owner[:2], owner[2] + OTHER
            extras[other] -= before.used + before.extra
            if not (terms and period in journal.merged):  # a restored row is kept as it is
                extras[other] += used + extra
                counts[period] = stamp, used, ""
                new_rows.pop(period, None)
                if period in late:
                    late[other] += late.pop(period)
            if terms:
                counts[other] = now, 0, terms
    return replace(journal, counts=counts, extras=extras, late=late, new_rows=new_rows)
