"""The one kind of cache: a dict with a bound, so that a hit costs one lookup."""

from collections.abc import Callable
from itertools import islice
from typing import TypeVar

Key = TypeVar("Key")
Value = TypeVar("Value")


class BoundedCache(dict[Key, Value]):
    """When it is full, the oldest eighth goes. Add to it with `put`, or by a miss on `compute`."""

    def __init__(
        self, size: int, compute: Callable[[Key], Value] | None = None, longest_key: int = 256
    ) -> None:
        """A value for longer text is computed but not kept, so `size` also bounds the bytes."""
        self._longest_key = longest_key
        self._size = size
        self._compute = compute

    def __missing__(self, key: Key) -> Value:
        if not self._compute:
            raise KeyError(key)
        value = self._compute(key)
        if not isinstance(key, (str, bytes)) or len(key) <= self._longest_key:
            self.put(key, value)
        return value

    def put(self, key: Key, value: Value) -> None:
        """The entry becomes the newest."""
        self.pop(key, None)
        if len(self) >= self._size:
            for oldest in list(islice(self, self._size // 8 + 1)):
                del self[oldest]
        self[key] = value
