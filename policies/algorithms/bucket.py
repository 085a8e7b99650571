"""What every algorithm offers."""

from typing import Final

# Packed, because a million tuples would be large, and the garbage collector would walk them.
# Every state begins with a label of LABEL_SIZE bytes that belongs to the store.
State = bytes | bytearray
LABEL_SIZE: Final = 7


class Bucket:
    used = 0  # whole units; above the capacity when in debt
    stale = False  # the stored state needs rewriting even if nothing is charged
    remembers = 0  # how long the state must be kept, even with nothing in use

    def until(self, level: int) -> int:
        """How long until no more than `level` units are in use."""
        raise NotImplementedError

    def add(self, units: int) -> None:
        """Charge units now, whether or not they fit."""
        raise NotImplementedError

    def refund(self, units: int, charged_at: int) -> None:
        """Give back units, if the charge still counts."""
        raise NotImplementedError

    def dump(self, label: bytes) -> State:
        raise NotImplementedError
