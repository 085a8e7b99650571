"""The listed clients, packed so that a reload of 100,000 reaches a worker without a pause."""

import pickle
from collections.abc import Iterator
from typing import cast
from zlib import crc32

from gateway.config.limits import OwnNumbers

# The name; then the tier, billing day and numbers, where it states them.
Listing = tuple[str, str | None, int | None, OwnNumbers]

_PARTS = 256


class ClientIndex:
    """A read-only table in parts, each unpacked when it is first needed."""

    def __init__(self, listings: dict[bytes, Listing]) -> None:
        self._size = len(listings)
        parts: list[dict[bytes, Listing]] = [{} for _ in range(_PARTS)]
        for key, listing in listings.items():
            parts[crc32(key) % _PARTS][key] = listing
        self._parts: list[bytes | dict[bytes, Listing]] = [pickle.dumps(part) for part in parts]

    def __len__(self) -> int:
        return self._size

    def get(self, key: bytes) -> Listing | None:
        index = crc32(key) % _PARTS
        if isinstance(part := self._parts[index], bytes):
            part = self._parts[index] = cast(dict[bytes, Listing], pickle.loads(part))
        return part.get(key)

    def parts(self) -> Iterator[dict[bytes, Listing]]:
        """Every part. One that is unpacked for this is not kept."""
        return (pickle.loads(part) if isinstance(part, bytes) else part for part in self._parts)
