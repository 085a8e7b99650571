"""What every algorithm offers."""

from typing import Protocol

# Packed, because a million tuples would be large, and the garbage collector would walk them.
# Every state begins with a label of LABEL_SIZE bytes that belongs to the store.
State = bytes | bytearray
LABEL_SIZE = 7


class Bucket(Protocol):
    used: int  # whole units; above the capacity when in debt
    stale: bool  # the stored state needs rewriting even if nothing is charged

    @property
    def remembers(self) -> int:
        """How long the state must be kept, even with nothing in use."""

    def until(self, level: int) -> int:
        """How long until no more than `level` units are in use."""

    def add(self, units: int) -> None:
        """Charge units now, whether or not they fit."""

    def refund(self, units: int, charged_at: int) -> None:
        """Give back units, if the charge still counts."""

    def dump(self, label: bytes) -> State: ...
