"""Ranges of addresses, written in the file or kept in lists of their own."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, NamedTuple

from pydantic import PlainValidator, ValidationInfo

from gateway.addresses import Networks, Span, parse_span, span_of
from gateway.config import values
from gateway.config.slips import cut_prefix

_SHOWN = 8
_FILE = "file:"
_FIX = 'write an address, a range such as "10.0.0.0/8", "private" or "file:NAME"'
_VAST = tuple(f"/{bits}" for bits in range(16))


class _CutPrefix(ValueError):
    pass


class _Item(NamedTuple):
    text: str
    spans: list[Span]
    file: Path | None = None


def _spans(text: str) -> Iterator[Span]:
    for word in text.replace(",", " ").split():
        if word.lower() == "private":
            yield from map(span_of, values.PRIVATE_NETWORKS)
        elif word.endswith(_VAST) and (fix := cut_prefix(word)):
            raise _CutPrefix(fix)
        else:
            yield parse_span(word)


def _read_list(path: Path) -> list[Span]:
    try:
        lines = path.read_text("utf-8-sig").split("\n")
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    spans: list[Span] = []
    for number, line in enumerate(lines, 1):
        try:
            spans += _spans(line.partition("#")[0])
        except _CutPrefix as fix:
            raise ValueError(f"line {number} of {path}: {fix}") from None
        except ValueError:
            raise ValueError(
                f"line {number} of {path} is not an address or a range; a comment begins with #"
            ) from None
    return spans


def _item(value: object, info: ValidationInfo) -> _Item:
    text = values.as_text(value, "10.0.0.0/8")
    if text.lower().startswith(_FILE):
        path = values.as_file(text[len(_FILE) :], info)
        return _Item(text, _read_list(path), path)
    try:
        spans = list(_spans(text))
    except _CutPrefix:
        raise
    except ValueError:
        spans = []
    if not spans:
        raise ValueError(_FIX)
    return _Item(re.sub(r"[\s,]+", ",", text), spans)


def _join(items: list[_Item]) -> Networks:
    shown = [item.text for item in items[:_SHOWN]]
    if len(items) > _SHOWN:
        shown.append(f"and {len(items) - _SHOWN:,} more")
    spans = (span for item in items for span in item.spans)
    return Networks(spans, ",".join(shown), [item.file for item in items if item.file])


_Ranges = Annotated[_Item, PlainValidator(_item)]
SomeNetworks = Annotated[Networks, values.read_as(values.Many[_Ranges], _join)]
AnyNetworks = Annotated[Networks, values.read_as(values.ManyOrNone[_Ranges], _join)]
