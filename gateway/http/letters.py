"""Folds the case and the accents of text beyond ASCII, in linear time."""

import re
from unicodedata import normalize

LONGEST = 64 * 1024
CUT = "\U0010ffff"  # stands for what follows that
# Java and PHP trim control characters too.
PADDING = "".join(c for c in map(chr, range(0x3001)) if c <= " " or c.isspace())
# Accents, which MySQL's default collation ignores, and characters that have no width.
_IGNORED = re.compile("[\u0300-\u036f\u00ad\u200b-\u200f\u2060\ufeff]+")
# Normalising sorts each run of combining marks, in quadratic time, so it is given short pieces.
_PIECE = 128
# Ends before ASCII where it can, since nothing combines across that; and never in a short run of
# marks, which are neither ASCII nor letters.
_ANY = f"(?s:.{{1,{_PIECE}}})"
_COMPOSABLE = re.compile(rf"{_ANY}(?=[\0-\x7f]|\Z)|{_ANY}[^\w\0-\x7f]{{0,32}}")


def _decomposed(text: str) -> str:
    return _IGNORED.sub("", normalize("NFKD", text).upper().casefold())


def fold_letters(text: str) -> str:
    if len(text) <= _PIECE and len(letters := _decomposed(text)) <= _PIECE:
        return normalize("NFC", letters).strip(PADDING)
    letters = ""
    for at in range(0, len(text), _PIECE):
        letters += _decomposed(text[at : at + _PIECE])
        if len(letters) >= LONGEST:
            break
    pieces = _COMPOSABLE.findall(letters, 0, LONGEST)
    folded = "".join([normalize("NFC", piece) for piece in pieces]).strip(PADDING)
    return folded if len(letters) < LONGEST else folded + CUT
