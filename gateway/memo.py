"""A cache that costs one dict lookup, for answers that depend on text from outside."""

from collections.abc import Callable
from typing import TypeVar

Key = TypeVar("Key")
Value = TypeVar("Value")

# Longer text is answered but not kept, so that the size below also bounds the bytes.
_LONGEST_KEY = 256
# A full memo starts afresh after this many times its size in misses. That is cheaper than
# tracking use, and a flood of new keys is then mostly answered without being kept.
_PATIENCE = 8


class Memo(dict[Key, Value]):
    __slots__ = ("_compute", "_size", "_unkept")

    def __init__(self, compute: Callable[[Key], Value], size: int = 4096) -> None:
        self._compute = compute
        self._size = size
        self._unkept = 0

    def __missing__(self, key: Key) -> Value:
        value = self._compute(key)
        if len(self) < self._size:
            if not isinstance(key, (str, bytes)) or len(key) <= _LONGEST_KEY:
                self[key] = value
        elif self._unkept < _PATIENCE * self._size:
            self._unkept += 1
        else:
            self._unkept = 0
            self.clear()
        return value
