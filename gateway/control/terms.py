"""The terms of a quota's row: its period, and the tier and allowance in force at some time."""

from collections.abc import Iterable
from urllib.parse import unquote

from gateway.config.limits import DEFAULT_TIER
from gateway.identity.caller import Client
from gateway.limiter.limiter import Limiter
from policies.accounts import Account, Period, owner_of
from policies.model import SECOND, QuotaTerms, Rule
from policies.rates import DAY
from policies.stores.ledger import Entry, Ledger, Marks, decode_terms

_LONGEST_PERIOD = 32 * DAY


def client_name(subject: str) -> str | None:
    owner = owner_of(subject)
    return unquote(owner[1:], errors="surrogatepass") if owner[:1] == "@" else None


def file_mark(limiter: Limiter) -> int:
    return int(limiter.config.hash, 16)


async def accounts_of(ledger: Ledger, entries: Iterable[Entry]) -> list[Account]:
    return await ledger.accounts([owner_of(entry.subject) for entry in entries])


def period_of(entry: Entry, account: Account) -> Period:
    """If the account has no period with this end, as after an upgrade, assume a whole one."""
    calendar = entry.calendar
    if (period := account.period(calendar, entry.end - 1)).end == entry.end:
        return period
    start = calendar.start_before(entry.end)
    return Period(start, entry.end, calendar.day_ending(entry.end), entry.end - start)


def _client_at(limiter: Limiter, entry: Entry, account: Account, time: int) -> Client | None:
    if (name := client_name(entry.subject)) is None:
        return None
    only_listed = not account.tiers and limiter.config.listed(name)
    tier = account.tier_at(time) or (
        DEFAULT_TIER if only_listed else decode_terms(entry.terms).tier
    )
    return limiter.authenticator.client(name, tier, at=time)


def _in_period(terms: QuotaTerms, period: Period, granted: int = 0) -> QuotaTerms:
    allowance = terms.allowance and terms.allowance - period.withheld(terms.allowance - granted)
    return terms._replace(allowance=allowance, billing_day=period.day, start=period.start)


def as_recorded(entry: Entry, account: Account) -> QuotaTerms:
    """The entry's fixed terms if it has them, or else the terms of its last charge."""
    terms = decode_terms(entry.terms)
    return terms if terms.start else _in_period(terms, period_of(entry, account))


def terms_at(
    limiter: Limiter, entry: Entry, account: Account, time: int, same_file: bool = True
) -> QuotaTerms:
    """Without `same_file`, another file was in force at `time`. The terms of the last charge then
    stand, unless the client had a new tier or a stored change.
    """
    recorded = decode_terms(entry.terms)
    limit, client = (
        limiter.settings.limits.get(entry.limit),
        _client_at(limiter, entry, account, time),
    )
    rule = limiter.router.rule_at(client, entry.limit, time) if limit and client else None
    if not (client and rule and rule.family == entry.family):
        return as_recorded(entry, account)._replace(shadow=bool(limit and limit.shadow))
    if same_file or rule.tier != recorded.tier or limiter.changes.in_force(client.subject, time):
        terms = _in_period(rule.terms, period_of(entry, account), rule.granted)
    else:
        terms = as_recorded(entry, account)
    return terms._replace(tier=client.tier, timezone=recorded.timezone, shadow=rule.shadow)


def terms_at_end(limiter: Limiter, entry: Entry, account: Account, marks: Marks) -> QuotaTerms:
    if decode_terms(entry.terms).start or entry.end <= marks.get("since", entry.end):
        return as_recorded(entry, account)
    same_file = marks["file"] == file_mark(limiter) and marks["file_since"] < entry.end
    return terms_at(limiter, entry, account, entry.end - 1, same_file)


async def fix_terms(
    limiter: Limiter, ledger: Ledger, entries: list[Entry], marks: Marks
) -> list[Entry]:
    """Store the terms at their end for those that lack them. All must have ended."""
    fixed = [entry for entry in entries if decode_terms(entry.terms).start]
    if not (unfixed := [entry for entry in entries if not decode_terms(entry.terms).start]):
        return fixed
    accounts = await accounts_of(ledger, unfixed)
    await adopt_periods(ledger, unfixed, accounts)
    terms = [
        terms_at_end(limiter, entry, account, marks).encode()
        for entry, account in zip(unfixed, accounts, strict=True)
    ]
    return fixed + await ledger.set_terms(unfixed, terms)


async def adopt_periods(ledger: Ledger, entries: list[Entry], accounts: list[Account]) -> None:
    """An account with no billing day takes it from its rows, which are older than accounts."""
    adopted, now = {}, ledger.now()
    for entry, account in zip(entries, accounts, strict=True):
        if not account.days and entry.calendar.unit == "month":
            start, end, day, _ = period_of(entry, account)
            if day and start <= now < end + _LONGEST_PERIOD:
                adopted[owner_of(entry.subject)] = Account(days=((0, day),), opened=start // SECOND)
    if adopted:
        await ledger.merge_accounts(adopted)


def unrecorded_rule(limiter: Limiter, entry: Entry) -> Rule | None:
    """For an entry with no terms, the rule that its subject's next request would probably meet."""
    name, client = client_name(entry.subject), None
    if not (limit := limiter.settings.limits.get(entry.limit)):
        return None
    if name is not None:
        is_any_key = limiter.settings.keys.unlisted == "accept" and name.startswith("key-")
        verified = bool(limiter.authenticator.providers) and not is_any_key
        client = limiter.authenticator.client(name, verified=verified)
    met = limiter.router.allowances(client, [entry.limit]).met
    if met and met[0].rule.family == entry.family:
        return met[0].rule
    return limit.rule(entry.limit, limit) if limit.quota else None


async def are_current(limiter: Limiter, uses: list[tuple[Rule, str]]) -> list[bool]:
    """For each rule and subject, False if an outdated token's tier gave another allowance."""
    ledger = limiter.store.ledger
    if not (ledger and limiter.authenticator.providers):
        return [True] * len(uses)
    accounts = await ledger.accounts([owner_of(subject) for _, subject in uses])

    def is_current(rule: Rule, subject: str, account: Account) -> bool:
        if not (rule.recorded and account.tier and (name := client_name(subject))):
            return True
        client = limiter.authenticator.client(name, account.tier)
        current = limiter.router.rule_at(client, rule.limit, limiter.changes.now())
        return (current.capacity, current.unlimited) == (rule.capacity, rule.unlimited)

    return [is_current(*use, account) for use, account in zip(uses, accounts, strict=True)]
