"""One spelling for all those that a common framework or database reads as the same.

Two values that fold together share an allowance, which is safe. Two that an app takes for the
same, and that we do not, would each earn their own.
"""

import re
from decimal import Decimal
from unicodedata import normalize

from policies.cache import BoundedCache

LONGEST = 64 * 1024
CUT = "\U0010ffff"  # stands for what follows that
# Java and PHP trim control characters too.
_PADDING = "".join(c for c in map(chr, range(0x3001)) if c <= " " or c.isspace())
# Accents, which MySQL's default collation ignores, and characters that have no width.
_IGNORED = re.compile("[\u0300-\u036f\u00ad\u200b-\u200f\u2060\ufeff]+")
# Normalising sorts each run of combining marks, in quadratic time, so it is given short pieces.
_PIECE = 128
# Ends before ASCII where it can, since nothing combines across that; and never in a short run of
# marks, which are neither ASCII nor letters.
_ANY = f"(?s:.{{1,{_PIECE}}})"
_COMPOSABLE = re.compile(rf"{_ANY}(?=[\0-\x7f]|\Z)|{_ANY}[^\w\0-\x7f]{{0,32}}")
_NUMBER = re.compile(r"[+-]?\d[\d_]*+(?:\.\d*+)?(?:e[+-]?0*\d{1,3})?")
_AROUND_UUID = re.compile(r"urn:|uuid:|[{}()-]")
_UUID = re.compile(r"([0-9a-f]{8})([0-9a-f]{4})([0-9a-f]{4})([0-9a-f]{4})([0-9a-f]{12})")
_ARRAY_SUFFIX = re.compile(r"\[\d*\]$")


def _decomposed(text: str) -> str:
    return _IGNORED.sub("", normalize("NFKD", text).upper().casefold())


def fold_case(text: str) -> str:
    text = text.strip(_PADDING)
    if text.isascii():
        return text.lower() if len(text) <= LONGEST else text[:LONGEST].lower() + CUT
    if len(text) <= _PIECE and len(letters := _decomposed(text)) <= _PIECE:
        return normalize("NFC", letters).strip(_PADDING)
    letters = ""
    for at in range(0, len(text), _PIECE):
        letters += _decomposed(text[at : at + _PIECE])
        if len(letters) >= LONGEST:
            break
    pieces = _COMPOSABLE.findall(letters, 0, LONGEST)
    folded = "".join([normalize("NFC", piece) for piece in pieces]).strip(_PADDING)
    return folded if len(letters) < LONGEST else folded + CUT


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
