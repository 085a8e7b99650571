"""Requests in flight. A slot comes back when it is released, not with time."""

from struct import Struct

from policies.algorithms.bucket import LABEL_SIZE, Bucket, State
from policies.model import SECOND, Rule

_STATE = Struct(f"<{LABEL_SIZE}sq")


class Slots(Bucket):
    def __init__(self, rule: Rule, state: State | None, now: int) -> None:
        self.used = _STATE.unpack(state)[1] if state else 0

    def until(self, level: int) -> int:
        # Nobody knows when a request will end; a second is a fair time to look again.
        return SECOND if self.used > level else 0

    def add(self, units: int) -> None:
        self.used += units

    def refund(self, units: int, charged_at: int) -> None:
        self.used = max(0, self.used - units)

    def dump(self, label: bytes) -> State:
        return _STATE.pack(label, self.used)
