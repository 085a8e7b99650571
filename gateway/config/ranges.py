"""Ranges of addresses, written in the file or kept in lists of their own."""

import re
from typing import Annotated, NamedTuple

from pydantic import PlainValidator, ValidationInfo

from gateway.addresses import ListFile, Networks, Span
from gateway.config import list_files, values

_SHOWN = 8
_FILE = "file:"
_POINTER = re.compile(r"#(?=/|$)")
_FIX = 'write an address, a range such as "10.0.0.0/8", "private" or "file:NAME"'


class _Item(NamedTuple):
    text: str
    spans: list[Span]
    file: ListFile | None = None


def _listed(text: str, info: ValidationInfo) -> _Item:
    name, *pointers = _POINTER.split(text[len(_FILE) :], 1)
    path, pointer = values.as_file(name, info), "".join(pointers)
    content = list_files.read_text(path)
    if is_json := list_files.is_json(content):
        spans = list_files.ranges_in_json(content, path, pointer)
    else:
        spans = list_files.ranges_in_lines(content, path)
        if pointers and spans:
            raise ValueError(f"{path} is not JSON, so it has no parts; remove #{pointer}")
    file = ListFile(
        path,
        pointer,
        needs_pointer=is_json and not pointers,
        has_ranges=bool(spans),
        has_comment=not is_json and list_files.has_comment(content),
    )
    return _Item(text, spans, file)


def _item(value: object, info: ValidationInfo) -> _Item:
    text = values.as_text(value, "10.0.0.0/8")
    if text.lower().startswith(_FILE):
        return _listed(text, info)
    try:
        spans, more = list_files.leading_ranges(text)
    except list_files.Slip:
        raise
    except ValueError:
        raise ValueError(_FIX) from None
    if more or not spans:
        raise ValueError(_FIX)
    return _Item(re.sub(r"[\s,]+", ",", text), spans)


def _join(items: list[_Item]) -> Networks:
    shown = [item.text for item in items[:_SHOWN]]
    if len(items) > _SHOWN:
        shown.append(f"and {len(items) - _SHOWN:,} more")
    spans = (span for item in items for span in item.spans)
    return Networks(spans, ",".join(shown), [item.file for item in items if item.file])


def too_wide_to_grant(networks: Networks | None) -> str:
    """What to do about a whole JSON file in a place that grants something; otherwise nothing."""
    for file in networks.lists if networks else ():
        if file.needs_pointer:
            name = file.path.name
            return (
                "a provider's JSON may also list addresses that anyone can rent, so pick the part"
                f' that you trust, as in "file:{name}#/prefixes"; "file:{name}#" is all of it'
            )
    return ""


_Ranges = Annotated[_Item, PlainValidator(_item)]
SomeNetworks = Annotated[Networks, values.ReadAs(values.Many[_Ranges], _join)]
AnyNetworks = Annotated[Networks, values.ReadAs(values.ManyOrNone[_Ranges], _join)]
