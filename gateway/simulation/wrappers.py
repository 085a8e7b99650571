"""Takes off what Docker, Kubernetes and syslog put in front of a line of a log."""

import re

_COLOUR = r"(?:\x1b\[[\d;]*+m)*+"
_ISO_TIME = r"\d{4}-\d\d-\d\dT\S++"
_PREFIX = re.compile(
    rf"""
    {_COLOUR} [\w.-]++ \ ++ \| {_COLOUR} \  {_COLOUR}            # docker compose logs
    | \[pod/[^\]]++\] \                                          # kubectl logs --prefix
    | (?:<\d++>)? (?:\w{{3}} \ ++ \d++ \ [\d:.]++ | {_ISO_TIME})
      (?:\ [^\s:]++)? \ [^\s"]+ (?<!:): \                         # syslog, and journalctl
    | <\d++>1 (?:\ \S++){{5}} \ (?:-|(?:\[[^\]]*+\])++) \        # syslog, RFC 5424
    | {_ISO_TIME} \ (?:std(?:out|err) \ F \ )?                   # --timestamps, and containerd
    """,
    re.VERBOSE,
)
_MOST_PREFIXES = 3

# Where a JSON record holds a whole line: Docker's, and journald's.
LINE_KEYS = ("log", "MESSAGE")


def without_prefixes(line: str) -> str:
    for _ in range(_MOST_PREFIXES):
        if not (found := _PREFIX.match(line)):
            break
        line = line[found.end() :]
    return line
