"""Names for slots, leases, calls and processes."""

import secrets
from functools import cache
from itertools import count
from typing import Final

_numbers: Final = count()


@cache
def _process_name() -> str:
    """Drawn at first use, so that processes forked after the import differ."""
    return secrets.token_hex(6)


def new_ticket() -> str:
    """A name that no other process of the fleet will make."""
    return f"{_process_name()}.{next(_numbers)}"
