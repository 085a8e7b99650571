"""Says how to fix a file that is not valid TOML."""

import re

import tomli

from gateway.config.slips import invisible_character

BACKSLASH = (
    "between double quotes a backslash begins an escape; put a Windows path in single quotes,"
    " as in 'C:\\data\\name', or write it with /"
)
_QUOTING = 'text goes in straight "quotes", and true and false are lower case'
# By the line, with its strings emptied and its comment removed.
_LINE_FIXES = {
    r"^\s*(```|~~~)": "this line is a Markdown code fence; remove it, and the one that matches it",
    r"^\s*(//|;|/\*)|[\"'\w\]}]\s+//": "a comment begins with #",
    r"^\s*[\w.-]+\s*:": "write = between a key and its value, not a colon",
    r"[\u2018-\u201e]": 'these quotes are curly; use straight "quotes"',
    r"=\s*[0-9]+([, .][0-9]+)*[, ][0-9]+\s*($|[,}])": "write a number with no commas or spaces",
    r"=\s*0[0-9]+\s*($|[,}])": "write a number with no 0 in front",
    r"=\s*$": "its value is missing",
    r"^[^\[{]*=\s*(\"\"|[0-9]+)\s*,\s*\S": 'several values go in brackets, as in ["a", "b"]',
    r"^[^\[{]*=.*[,;]\s*$": "a line ends with no comma or semicolon",
    r"\"\"\s+[\"\w]": "put a comma between the items",
    r"^\s*\[[^\]=]*$": "the table's name lacks its closing bracket",
    r"^\s*\[+[^\]=]*[^\w\s.\"'\[\]-]|^[^=\[]*\w \w.*=|^\s*\[.*\w \w|[{,]\s*\w+ \w+\s*=": (
        'a name with a space or a sign in it goes in "quotes"'
    ),
}


def syntax_fix(error: tomli.TOMLDecodeError) -> str:
    """Names the line's key, but not its value, which may be a secret."""
    line = error.doc.split("\n")[error.lineno - 1]
    if invisible := invisible_character(error.doc[error.pos : error.pos + 1], spaces=True):
        return f"there is {invisible} here, perhaps from a web page; retype it as a plain space"
    if "twice" in error.msg or "overwrite" in error.msg:
        return "each table and key may appear only once, so join the two"
    key = re.match(r"\s*([\w.-]+)\s*=", line)
    fix = _fix(line, error.msg)
    return f"look at {key[1]}: {fix}" if key else fix


def _fix(line: str, message: str) -> str:
    if "\\" in line and re.search("escape|hex value|Illegal char|Unterminated", message, re.I):
        return BACKSLASH
    if re.search(r"Illegal character '\\[nr]'|Unterminated string|Expected \"'\"", message):
        return "a closing quote is missing"
    outline = re.sub(r"\"[^\"]*\"|'[^']*'", '""', line[:1000]).partition("#")[0]
    if fix := next((fix for form, fix in _LINE_FIXES.items() if re.search(form, outline)), None):
        return fix
    if "Unclosed" in message:
        return "a comma or a closing bracket is missing, here or on an earlier line"
    return _QUOTING
