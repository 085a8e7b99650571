"""A memory store's accounts. Its quota file saves them, and loads them at a start."""

from functools import lru_cache

from policies.accounts import NO_ACCOUNT, Account, decode_account, owner_of, withheld
from policies.algorithms.bucket import LABEL_SIZE, State
from policies.algorithms.fixed_window import STATE
from policies.cache import BoundedCache
from policies.model import Rule
from policies.stores.table import Table, label

MAX_ACCOUNTS = 2_000_000
_MAX_RULES = 4096


class AccountTable:
    def __init__(self, saved: bool = False) -> None:
        self.table = Table("accounts", MAX_ACCOUNTS)
        self.unsaved: dict[str, tuple[str, int]] = {}  # each one's text, and when it lapses
        self._saved = saved
        self._changed_day: set[str] = set()
        self._rules: BoundedCache[tuple[Rule, int, int], Rule] = BoundedCache(_MAX_RULES)

    def get(self, owner: str) -> Account:
        state = self.table.states("", owner).get(owner)
        return _decode(bytes(state[LABEL_SIZE:])) if state else NO_ACCOUNT

    def put(self, owner: str, account: Account, now: int) -> None:
        text, lapses = account.encode(), now + account.kept_for
        self.load(owner, text, lapses, len(account.days), now)
        if self._saved:
            self.unsaved[owner] = text, lapses

    def load(self, owner: str, text: str, lapses: int, days: int, now: int) -> None:
        """If the table is full, those with only a tier make room first."""
        states = self.table.states("", owner)
        if owner not in states:
            if self.table.size >= self.table.capacity:
                self.table.make_room(now)
            self.table.size += 1
        states[owner] = label(lapses, days) + text.encode()
        if days > 1:
            self._changed_day.add(owner)

    def remove(self, owner: str) -> None:
        self.table.size -= self.table.states("", owner).pop(owner, None) is not None
        self._changed_day.discard(owner)
        self.unsaved.pop(owner, None)

    def present_rule(
        self, rule: Rule, subject: str, state: State | None, now: int, opens: bool = True
    ) -> Rule:
        """The rule with the billing day and the allowance of the subject's present period."""
        stamp, end = now, 0
        if state and (stored := STATE.unpack(state))[2] > now:
            stamp, end = max(stored[1], now), stored[2]
            is_usual = not (self._changed_day and owner_of(subject) in self._changed_day)
            if is_usual and end == rule.window_end(stamp):
                return rule
        return self.rule_at(rule, subject, stamp, now, end, opens)

    def rule_at(
        self, rule: Rule, subject: str, time: int, now: int, open_end: int = 0, opens: bool = True
    ) -> Rule:
        assert rule.calendar
        stored = self.get(owner := owner_of(subject))
        account = stored.opening(rule.calendar, time, now, open_end)
        if opens and account != stored:
            self.put(owner, account, now)
        period = account.period(rule.calendar, time)
        key = rule, period.day, withheld(rule, period)
        if key not in self._rules:
            self._rules.put(key, rule.for_period(key[1], key[2]))
        return self._rules[key]


@lru_cache(maxsize=4096)
def _decode(text: bytes) -> Account:
    return decode_account(text)
