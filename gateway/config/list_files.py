"""Reads a list of addresses as it is published: lines of text, JSON, or lines of JSON."""

import contextlib
import json
import re
from collections.abc import Iterator
from pathlib import Path

from gateway.addresses import Span, parse_span, span_of
from gateway.config.slips import cut_prefix
from gateway.config.values import PRIVATE_NETWORKS, suggest

MAX_LIST_BYTES = 64 << 20

_PRIVATE = "private"
_SHORT_PREFIXES = tuple(f"/{bits}" for bits in range(16))
_INVISIBLE = re.compile("[\u00ad\u200b-\u200f\u202a-\u202e\u2060\ufeff]")
_COMMENT = re.compile(r"#|(?<!\S);")  # after other text, a semicolon separates columns
_COLUMN = re.compile(r"""[^\s,;"']+""")
# The shape of an address, valid or not. A time such as 10:30:00 has too few colons for one.
_ADDRESS = r"(?:\d++(?:\.\d++){3}|(?=[\da-fA-F:]{0,35}::|(?:[\da-fA-F]{1,4}:){6})[\w:.%]++)"
_RANGE = re.compile(rf"{_ADDRESS}(?:/[\d.]*+|-{_ADDRESS})?")
_SPACED = re.compile(rf"(?<![\w.:])({_ADDRESS})\s*+(?:(/)\s*+(?=\d)|[-\u2013]\s*+(?={_ADDRESS}))")
_MASK = re.compile(r"(?:255|0(?!\.0\.0\.0))(?:\.\d+){3}")  # a netmask, or its inverse
_HEADING = re.compile(r"(?i)(?<![a-z])(ip|cidr|prefix|network|range|addr|subnet)")


class Slip(ValueError):
    """Text that can be read as ranges, but not as those that were meant. It gives the fix."""


def leading_ranges(line: str) -> tuple[list[Span], bool]:
    """The ranges that a line begins with, and whether other text follows. Raises ValueError."""
    if _RANGE.fullmatch(line):
        return [_span(line)], False
    if " /" in line or "/ " in line or "-" in line or "\u2013" in line:
        line = _SPACED.sub(lambda found: found[1] + (found[2] or "-"), line)
    words: list[str] = []
    more = False
    for word in _COLUMN.findall(line):
        if words and _is_single(words[-1]) and _MASK.fullmatch(word):
            words[-1] += "/" + word
        elif _RANGE.match(word) or word.lower() == _PRIVATE:
            words.append(word)
        elif not (words and word.lower() in ("mask", "netmask")):
            more = True
            break
    spans = [_span(word) for word in words if word.lower() != _PRIVATE]
    if len(words) == 2 and all(map(_is_single, words)):
        _refuse_first_and_last(spans, words)
    if len(spans) < len(words) and not more:  # with more text, the word begins a remark
        spans += map(span_of, PRIVATE_NETWORKS)
    return spans, more


def _is_single(word: str) -> bool:
    return not ("/" in word or "-" in word or word.lower() == _PRIVATE)


def _span(word: str) -> Span:
    first, dash, last = word.partition("-")
    if dash and "%" not in first:
        span = parse_span(first)[0], parse_span(last)[1]
        if span[0] >= span[1] or (":" in first) != (":" in last):
            raise ValueError
        return span
    if word.endswith(_SHORT_PREFIXES) and (fix := cut_prefix(word)):
        raise Slip(fix)
    return parse_span(word)


def _refuse_first_and_last(spans: list[Span], words: list[str]) -> None:
    first, end = spans[0][0], spans[1][1]
    if first < end and first % 256 == end % 256 == 0:
        raise Slip(
            f"these may be the ends of a range; if so write {'-'.join(words)},"
            " and if not, write them apart"
        )


def read_text(path: Path) -> str:
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(MAX_LIST_BYTES + 1)
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    if len(text) > MAX_LIST_BYTES:
        raise ValueError(f"{path} is over {MAX_LIST_BYTES >> 20} MiB; split it")
    return text if text.isascii() else _INVISIBLE.sub("", text)


def is_json(text: str) -> bool:
    return bool(re.match(r"\s*[{\[]", text))


def has_comment(text: str) -> bool:
    return bool(_COMMENT.search(text))


def ranges_in_lines(text: str, path: Path) -> list[Span]:
    spans: list[Span] = []
    heading = 0  # the number of the line that names the columns
    for number, line in enumerate(text.split("\n"), 1):
        if "#" in line or ";" in line:
            line = _COMMENT.split(line, 1)[0]
        try:
            found, more = leading_ranges(line.strip())
        except Slip as fix:
            raise ValueError(f"line {number} of {path}: {fix}") from None
        except ValueError:
            raise _not_a_range(number, path) from None
        if more and not found:
            if spans or heading or "." in line or not _HEADING.search(line):
                raise _not_a_range(number, path)
            heading = number
        spans += found
    if heading and not spans:
        raise _not_a_range(heading, path)
    return spans


def _not_a_range(number: int, path: Path) -> ValueError:
    return ValueError(
        f"line {number} of {path} does not begin with an address or a range, or a # comment"
    )


def ranges_in_json(text: str, path: Path, pointer: str) -> list[Span]:
    """From every string under the pointer, in each of the file's documents."""
    spans: list[Span] = []
    for string in _strings(_parts(_documents(text, path), path, pointer)):
        if _RANGE.fullmatch(word := _INVISIBLE.sub("", string).strip()):
            try:
                spans.append(_span(word))
            except Slip as fix:
                raise ValueError(f"{word} in {path}: {fix}") from None
            except ValueError:
                continue  # other text of that shape, such as a version
    return spans


def _documents(text: str, path: Path) -> list[object]:
    documents, decoder, at, start = [], json.JSONDecoder(), 0, re.compile(r"\S")
    try:
        while found := start.search(text, at):
            document, at = decoder.raw_decode(text, found.start())
            documents.append(document)
    except RecursionError:
        raise ValueError(f"{path} is nested too deeply") from None
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON, or is cut short: {error}") from None
    return documents


def _parts(values: list[object], path: Path, pointer: str) -> list[object]:
    for step in pointer.split("/")[1:]:
        name, inner = step.replace("~1", "/").replace("~0", "~"), []
        for value in values:
            with contextlib.suppress(LookupError):
                if isinstance(value, dict):
                    inner.append(value[name])
                elif isinstance(value, list) and name.isdecimal():
                    inner.append(value[int(name)])
        if not inner:
            hint = suggest(name, values[0]) if isinstance(values[0], dict) else ""
            raise ValueError(f"{hint}{path} has nothing at {pointer}")
        values = inner
    return values


def _strings(values: list[object]) -> Iterator[str]:
    while values:
        value = values.pop()
        if isinstance(value, str):
            if "." in value or ":" in value:
                yield value
        elif isinstance(value, dict):
            values += value.keys()
            values += value.values()
        elif isinstance(value, list):
            values += value
