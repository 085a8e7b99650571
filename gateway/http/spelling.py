"""One spelling for all those that a common framework or database reads as the same.

Two values that fold together share an allowance, which is safe. Two that an app takes for the
same, and that we do not, would each earn their own.
"""

import re
import unicodedata
from decimal import Decimal

from policies.cache import BoundedCache

_LONGEST = 64 * 1024  # what follows is ignored
# Java and PHP trim control characters too.
_PADDING = "".join(c for c in map(chr, range(0x3001)) if c <= " " or c.isspace())
# Accents, which MySQL's default collation ignores, and characters that have no width.
_IGNORED = re.compile("[\u0300-\u036f\u00ad\u200b-\u200f\u2060\ufeff]")
_NUMBER = re.compile(r"[+-]?\d[\d_]*+(?:\.\d*+)?(?:e[+-]?0*\d{1,3})?")
_AROUND_UUID = re.compile(r"urn:|uuid:|[{}()-]")
_UUID = re.compile(r"([0-9a-f]{8})([0-9a-f]{4})([0-9a-f]{4})([0-9a-f]{4})([0-9a-f]{12})")
_ARRAY_SUFFIX = re.compile(r"\[\d*\]$")


def fold_case(text: str) -> str:
    text = text.strip(_PADDING)[:_LONGEST]
    if text.isascii():
        return text.lower()
    letters = unicodedata.normalize("NFKD", text).upper().casefold()
    return unicodedata.normalize("NFC", _IGNORED.sub("", letters)).strip(_PADDING)


def fold_value(text: str) -> str:
    """Also as a number or a UUID, since `007` and `7` name the same row."""
    text = fold_case(text)
    if len(text) >= 32 and (uuid := _UUID.fullmatch(_AROUND_UUID.sub("", text))):
        return "-".join(uuid.groups())
    if not _NUMBER.fullmatch(text) or (text.isdigit() and text.isascii() and text[0] != "0"):
        return text
    number = Decimal(text.replace("_", ""))
    digits = f"{number:f}" if number else "0"
    return digits.rstrip("0").rstrip(".") if "." in digits else digits


def _fold_name(name: str) -> str:
    """PHP reads `.` and a space as `_`; PHP, Rails and Express read `a[]` and `[a]` as `a`."""
    name = _ARRAY_SUFFIX.sub("", fold_case(name)).replace("]", "")
    return re.sub(r"[. \[]", "_", name.lstrip("["))


FIELD_NAMES = BoundedCache(4096, _fold_name)
