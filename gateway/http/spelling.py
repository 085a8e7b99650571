"""One spelling for all those that a common framework or database reads as the same.

Two values that fold together share an allowance, which is safe. Two that an app takes for the
same, and that we do not, would each earn their own.
"""

import re
from decimal import Decimal

from gateway.http.letters import CUT, LONGEST, PADDING, fold_letters
from policies.cache import BoundedCache

_NUMBER = re.compile(r"[+-]?\d[\d_]*+(?:\.\d*+)?(?:e[+-]?0*\d{1,3})?")
_AROUND_UUID = re.compile(r"urn:|uuid:|[{}()-]")
_UUID = re.compile(r"([0-9a-f]{8})([0-9a-f]{4})([0-9a-f]{4})([0-9a-f]{4})([0-9a-f]{12})")
_ARRAY_SUFFIX = re.compile(r"\[\d*\]$")


def fold_case(text: str) -> str:
    text = text.strip(PADDING)
    if text.isascii():
        return text.lower() if len(text) <= LONGEST else text[:LONGEST].lower() + CUT
    return fold_letters(text)


def fold_value(text: str) -> str:
    """Also as a number or a UUID, since `007` and `7` name the same row."""
    text = _uncut(text)
    # No e-mail address has a space, and some apps drop any.
    return _as_identifier("".join(text.split()) if "@" in text else text)


def fold_account(text: str) -> str:
    """As `fold_value`, and without any space, as some apps read a user name or a phone number."""
    return _as_identifier("".join(_uncut(text).split()))


def _uncut(text: str) -> str:
    return fold_case(text.removesuffix(CUT)).removesuffix(CUT)


def _as_identifier(text: str) -> str:
    if len(text) >= 32 and (uuid := _UUID.fullmatch(_AROUND_UUID.sub("", text))):
        return "-".join(uuid.groups())
    if not _NUMBER.fullmatch(text) or (text.isdigit() and text.isascii() and text[0] != "0"):
        return text
    number = Decimal(text.replace("_", ""))
    digits = f"{number:f}" if number else "0"
    return digits.rstrip("0").rstrip(".") if "." in digits else digits


def fold_name(name: str) -> str:
    """PHP reads `.` and a space as `_`; PHP, Rails and Express read `a[]` and `[a]` as `a`."""
    name = fold_case(name)
    if "]" in name:
        name = _ARRAY_SUFFIX.sub("", name).replace("]", "")
    return name.lstrip("[").replace(".", "_").replace(" ", "_").replace("[", "_")


FIELD_NAMES = BoundedCache(4096, fold_name)
