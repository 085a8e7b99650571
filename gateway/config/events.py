"""The shape of [events]."""

import base64
import contextlib
from typing import Annotated

from pydantic import Field

from gateway.config import values
from gateway.config.endpoints import WebUrl
from gateway.config.section import Section

# Anyone who sees one signed event can try keys offline.
_SHORTEST_KEY = 16


def _signing_key(text: str) -> bytes:
    """Standard Webhooks writes a key in base64, usually after "whsec_"."""
    encoded = text.strip().removeprefix("whsec_").rstrip("=")
    with contextlib.suppress(ValueError):
        key = base64.b64decode(encoded + "=" * (-len(encoded) % 4), validate=True)
        if len(key) >= _SHORTEST_KEY:
            return key
    raise ValueError(
        f"write {_SHORTEST_KEY} or more random bytes in base64, with or without whsec_ before"
        " them; `openssl rand -base64 32` makes such a secret"
    )


SigningKey = Annotated[bytes, values.from_text(_signing_key, "whsec_...")]


class Events(Section):
    url: WebUrl
    secret: SigningKey | None = Field(default=None, repr=False)
