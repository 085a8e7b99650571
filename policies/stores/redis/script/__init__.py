"""The one script that Redis runs: the files here and the algorithms' twins, end to end."""

import hashlib
from importlib.resources import files


def _read(package: str, names: str) -> str:
    folder = files(package)
    return "\n".join(folder.joinpath(f"{name}.lua").read_text("utf-8") for name in names.split())


_ALGORITHMS = "policies.algorithms"

SCRIPT = "\n".join(
    [
        # This has Redis refuse the whole call, before any write, when it is full or a replica.
        "#!lua",
        _read(__name__, "call clock"),
        _read(
            _ALGORITHMS, "exact bucket token_bucket sliding_window sliding_log fixed_window slots"
        ),
        _read(__name__, "subjects ledger admit"),
        # Redis runs a script from its top for each call, so every definition costs each call.
        "local function define_rare_operations()",
        _read(_ALGORITHMS, "pace"),
        _read(__name__, "operands ledger_edits limits leases queues"),
        "end",
        _read(__name__, "run"),
    ]
)
RESUME = _read(__name__, "resume")
SHA = hashlib.sha1(SCRIPT.encode(), usedforsecurity=False).hexdigest()
