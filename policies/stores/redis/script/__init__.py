"""The one script that Redis runs: the files here and the algorithms' twins, end to end."""

import hashlib
from importlib.resources import files

_PARTS = (
    (__name__, "call clock"),
    (
        "policies.algorithms",
        "exact bucket token_bucket sliding_window sliding_log fixed_window slots pace",
    ),
    (__name__, "subjects ledger limits admit leases queues run"),
)

# The shebang has Redis refuse the whole call, before any write, when it is full or a replica.
SCRIPT = "#!lua\n" + "\n".join(
    files(package).joinpath(f"{name}.lua").read_text("utf-8")
    for package, names in _PARTS
    for name in names.split()
)
SHA = hashlib.sha1(SCRIPT.encode(), usedforsecurity=False).hexdigest()
