"""The ways in which servers read a path.

Each server takes some of the same few steps before it routes, in an order of its own, and a request
may pass several servers. So a path's readings are all that those steps can make of it.
"""

import re
from collections.abc import Callable
from functools import lru_cache

from gateway.http.escapes import unquoted

# Each reading is matched against the file's patterns, so these bound the work for one path.
MAX_READINGS = 64
MAX_READ = 128 * 1024  # characters, in all

_KEPT_ESCAPES = ("%25", "%23", "%2e", "%2f", "%3b", "%5c")
_PARAMETERS = re.compile(r";[^/]*+")
_SLASHES = re.compile(r"//++")
_PADDING = "." + "".join(map(chr, range(0x21)))
_DOT_SEGMENT = re.compile(r"[/\\]\.\.?(?:[/\\;#\0]|[\0- ]*+\Z)")


def is_plain(path: str) -> bool:
    """If so, it has one reading. This is thrice as fast as a regular expression."""
    odd = "%" in path or ";" in path or "#" in path or "\\" in path
    return not (odd or "//" in path or "/." in path or path[-1:] in "/.")


def decode(text: str) -> str:
    return unquoted(text, "surrogateescape")


def normalise(path: str) -> str:
    """The path as the most forgiving origin would read it. The root is the empty string."""
    if is_plain(path):
        return path.lower()
    decoded = decode(path.partition("#")[0])
    kept: list[str] = []
    for segment in _PARAMETERS.sub("", decoded.replace("\\", "/")).split("/"):
        if segment == "..":
            del kept[-1:]
        elif segment not in ("", "."):
            kept.append("/" + segment)
    return "".join(kept).lower()


def has_dot_segment(path: str) -> bool:
    """In any reading."""
    return bool(_DOT_SEGMENT.search(decode(path)))


def has_unclear_dot_segment(path: str) -> bool:
    """One with something else odd, so that servers differ on where it leads."""
    return any(sign in path for sign in ("%", ";", "#", "\\", "//")) and has_dot_segment(path)


def _decode_text(path: str) -> str:
    """Leaves the escapes that shape a path, and `%25`, so that nothing is decoded twice."""
    for escape in _KEPT_ESCAPES:
        path = path.replace(escape, "%25" + escape[1:])
    return decode(path).lower()


def _resolve_dots(path: str) -> str:
    """RFC 3986, section 5.2.4."""
    segments = path.split("/")[1:]
    kept: list[str] = []
    for segment in segments:
        if segment == "..":
            del kept[-1:]
        elif segment != ".":
            kept.append(segment)
    return "/" + "/".join(kept + [""] * (segments[-1] in (".", "..")))


def _drop_authority(path: str) -> str:
    """Node's `new URL(path, base)` takes `//a/b` for the path `/b` on the host `a`."""
    return "/" + path.lstrip("/").partition("/")[2] if path.startswith("//") else path


# Each with the text without which it does nothing.
_STEPS: list[tuple[str, Callable[[str], str]]] = [
    ("%", _decode_text),
    ("%2e", lambda path: path.replace("%2e", ".")),
    ("%2f", lambda path: path.replace("%2f", "/")),
    ("%3b", lambda path: path.replace("%3b", ";")),
    ("%5c", lambda path: path.replace("%5c", "\\")),
    ("#", lambda path: path.partition("#")[0]),
    ("\0", lambda path: path.partition("\0")[0]),
    (";", lambda path: _PARAMETERS.sub("", path)),  # Java's servers
    ("\\", lambda path: path.replace("\\", "/")),  # IIS, and all that parse URLs as browsers do
    ("//", lambda path: _SLASHES.sub("/", path)),
    ("//", _drop_authority),
    ("/.", _resolve_dots),
    ("", lambda path: path.rstrip("/")),
    # Windows and Caddy ignore final dots and spaces, and a pattern's `$` a final newline.
    ("", lambda path: path.rstrip(_PADDING)),
    ("\n", lambda path: path.removesuffix("\n")),
]


@lru_cache(2)  # several rules may ask about one long path
def readings(path: str) -> tuple[str, ...] | None:
    """In lower case, with the path as sent first. None if they are too many to check."""
    found = [path.lower()]
    size = len(path)
    for known in found:  # which grows meanwhile
        for sign, step in _STEPS:
            if sign in known and (reading := step(known)) not in found:
                found.append(reading)
                size += len(reading)
        if len(found) > MAX_READINGS or size > MAX_READ:
            return None
    return tuple(found)
