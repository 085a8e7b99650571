"""The script that the channel calls: files from here and the algorithms' Lua, end to end."""

import hashlib
from importlib.resources import files


def _read(package: str, names: str) -> str:
    folder = files(package)
    return "\n".join(folder.joinpath(f"{name}.lua").read_text("utf-8") for name in names.split())


def _on_demand(name: str, *parts: str) -> str:
    """A function that runs these parts when it is first called, and returns their `exports`.

    Redis runs a script from its top for each call, so every definition there costs each call.
    """
    start = f"local loaded local function {name}() if loaded then return loaded end"
    return "\n".join([start, "local exports = {} loaded = exports", *parts, "return exports end"])


_ALGORITHMS = "policies.algorithms"

SCRIPT = "\n".join(
    [
        # This has Redis refuse the whole call, before any write, when it is full or a replica.
        "#!lua",
        _read(__name__, "call clock"),
        _read(
            _ALGORITHMS, "exact bucket token_bucket sliding_window sliding_log fixed_window slots"
        ),
        _read(__name__, "subjects"),
        _on_demand(
            "quotas",
            _read(__name__, "ledger"),
            _on_demand(
                "edits", _read(__name__, "operands account calendar periods restarts ledger_edits")
            ),
            _read(__name__, "quotas"),
        ),
        _read(__name__, "admit"),
        _on_demand(
            "rare_operations",
            _read(_ALGORITHMS, "pace"),
            _read(__name__, "operands limits leases reservations queues account statements"),
        ),
        _read(__name__, "run"),
    ]
)
RESUME = _read(__name__, "resume")
SHA = hashlib.sha1(SCRIPT.encode(), usedforsecurity=False).hexdigest()
