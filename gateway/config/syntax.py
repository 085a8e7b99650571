"""Says how to fix a file that is not valid TOML."""

import re
import unicodedata

import tomli


def syntax_fix(error: tomli.TOMLDecodeError) -> str:
    """Names the line's key, but not its value, which may be a secret."""
    line = error.doc.split("\n")[error.lineno - 1]
    if line.lstrip().startswith(("```", "~~~")):
        return "this line is a Markdown code fence; remove it, and the one that matches it"
    if invisible := _invisible(error.doc[error.pos : error.pos + 1]):
        return f"there is {invisible} here, perhaps from a web page; retype it as a plain space"
    if "twice" in error.msg or "overwrite" in error.msg:
        return "each table and key may appear only once, so join the two"
    key = re.match(r"\s*([\w.-]+)\s*=", line)
    fix = 'text goes in straight "quotes", and true and false are lower case'
    return f"look at {key[1]}: {fix}" if key else fix


def _invisible(character: str) -> str | None:
    if character.isascii() or unicodedata.category(character) not in ("Zs", "Zl", "Zp", "Cf"):
        return None
    name = unicodedata.name(character).lower().replace("no-break", "non-breaking")
    return f"a {name} (U+{ord(character):04X})"
