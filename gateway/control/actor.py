"""Who asks for a change."""

from typing import NamedTuple

import structlog

log = structlog.get_logger()


class Actor(NamedTuple):
    token: str  # its name
    address: str
    # The id of the call's audit entry. A retry has the same one, so an action that adds to
    # something can store it with what it adds, and then do nothing the second time.
    call: str

    def log(self, event: str, fields: dict[str, object]) -> None:
        given = {name: value for name, value in fields.items() if value is not None}
        log.info(event, **given, by=self.token)
