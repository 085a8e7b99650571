"""A short hash of a configuration, by which a fleet's gateways see whether they agree."""

import contextlib
import hashlib
import json
from typing import Any

from gateway.config.schema import Settings

# These may rightly differ from one machine to the next.
_LOCAL = {
    "server": ("listen", "tls", "workers"),
    "store": ("url", "file"),
    "admin": ("listen", "token", "tokens", "history"),
    "decide": ("listen",),
}


def config_hash(content: dict[str, Any], settings: Settings) -> str:
    """Of the settings as they were read, so comments and layout make no difference.

    Tables keep their order, since that of [prices] has a meaning.
    """
    shared = {
        name: {key: value for key, value in table.items() if key not in _LOCAL.get(name, ())}
        if isinstance(table, dict)
        else table
        for name, table in sorted(content.items())
    }
    digest = hashlib.sha256(json.dumps({k: v for k, v in shared.items() if v}).encode())
    certificates = settings.server.tls.files if settings.server.tls else []
    for path in (each for each in settings.files if each not in certificates):
        with contextlib.suppress(OSError):  # it has just been read, and a watch sees it go
            digest.update(path.read_bytes())
    return digest.hexdigest()[:12]
