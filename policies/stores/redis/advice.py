"""What to do about the errors of a server that lacks something that our scripts need."""

import re

_NEEDS = "the gateway needs Redis 7.0 or later, or Valkey; see Other servers in docs/fleet.md"
_FIXES = {
    # Redis 6 and Dragonfly take the first line of our scripts for Lua.
    r"unexpected symbol near '#'": (
        f"this server refuses scripts that begin with #!lua, as Dragonfly and Redis 6 do; {_NEEDS}"
    ),
    r"undeclared key": (
        f"this server keeps a script to the keys that it declares, as Dragonfly does; {_NEEDS}"
    ),
    r"NOPERM|ACL failure|user executing the script can't": (
        "give the gateway's user the ACL in docs/fleet.md"
    ),
}


def advice(error: str) -> dict[str, str]:
    """Fields for the log."""
    return next(({"fix": fix} for sign, fix in _FIXES.items() if re.search(sign, error)), {})
