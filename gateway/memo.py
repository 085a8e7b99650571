"""A cache that costs one dict lookup, for answers that depend on text from outside."""

from collections.abc import Callable
from typing import TypeVar

Key = TypeVar("Key")
Value = TypeVar("Value")

# Longer text is answered but not kept, so that the size below also bounds the bytes.
_LONGEST_KEY = 256


class Memo(dict[Key, Value]):
    __slots__ = ("_compute", "_size")

    def __init__(self, compute: Callable[[Key], Value], size: int = 4096) -> None:
        self._compute = compute
        self._size = size

    def __missing__(self, key: Key) -> Value:
        value = self._compute(key)
        if not isinstance(key, str | bytes) or len(key) <= _LONGEST_KEY:
            if len(self) >= self._size:
                self.clear()  # cheaper than tracking use, and what is hot is back at once
            self[key] = value
        return value
