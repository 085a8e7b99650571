"""Reads named values from a query, a Cookie header and a form. Raises ClientError."""

import re
from collections.abc import Iterator
from email.message import Message
from email.utils import collapse_rfc2231_value
from urllib.parse import unquote, unquote_to_bytes

from python_multipart import MultipartParser
from python_multipart.exceptions import FormParserError

from gateway.http.errors import ClientError
from gateway.http.fields import encode
from gateway.http.spelling import FIELD_NAMES

MAX_FIELDS = 10_000

# Decoding escapes is slow, so only names and the wanted field are decoded, within these bounds.
_LONGEST_NAME = 1024
_LONGEST_VALUE = 256 * 1024
_MAX_PART_HEAD = 8 * 1024
_CHARSETS = ("utf-8", "utf8", "us-ascii", "iso-8859-1")
_PLAIN_ENCODINGS = ("7bit", "8bit", "binary")
_COOKIE_ESCAPE = re.compile(r"\\(?:([0-3][0-7]{2})|(.))")
_TOO_MANY = f"the form has over {MAX_FIELDS:,} fields; send fewer"


def _as_text(value: bytes) -> str:
    try:
        return value.decode()
    except UnicodeDecodeError:  # as Django and Tomcat read it
        return value.decode("latin-1")


def _unescape(text: bytes) -> bytes:
    return unquote_to_bytes(text.replace(b"+", b" "))


def query_values(query: str, name: str) -> list[str]:
    values = []
    for pair in query.replace("#", "&").split("&"):  # some servers end the query at a "#"
        key, _, value = pair.partition("=")
        if "%" in pair or "+" in pair or not pair.isascii():
            key, value = _as_text(_unescape(encode(key))), _as_text(_unescape(encode(value)))
        if FIELD_NAMES[key] == name:
            values.append(value)
    return values


def cookie_values(lines: list[str], name: str) -> list[str]:
    values = []
    for cookie in ";".join(lines).split(";"):
        key, _, value = cookie.partition("=")
        if FIELD_NAMES[unquote(key) if "%" in key else key] == name:
            value = value.strip().strip('"')
            if "\\" in value:  # as Python's frameworks read it
                value = _COOKIE_ESCAPE.sub(lambda m: m[2] or chr(int(m[1], 8)), value)
            values.append(unquote(value) if "%" in value else value)
    return values


def _parsed_header(name: str, value: str) -> Message:
    header = Message()
    header[name] = value
    return header


def _parameters(header: Message, name: str) -> set[str]:
    """All its values, since frameworks differ on which of two counts."""
    found = header.get_params([], header.keys()[0])
    return {collapse_rfc2231_value(value) for key, value in found if key.lower() == name}


def _check_charset(content_type: Message) -> None:
    if any(each.lower() not in _CHARSETS for each in _parameters(content_type, "charset")):
        raise ClientError("the form's charset cannot be read; send it as UTF-8", 415)


def form_values(body: bytes, content_type: str, name: str) -> list[str]:
    """A body of any other type has none. One with no type is a form to Rack."""
    kind = content_type.lower()
    if kind and not kind.startswith(("application/x-www-form-urlencoded", "multipart/")):
        return []
    if ";" in kind:
        _check_charset(_parsed_header("Content-Type", content_type))
    if kind.startswith("multipart/"):
        return [_as_text(v) for key, v in _multipart_fields(body, content_type) if key == name]
    pairs = [pair.partition(b"=") for pair in body.split(b"&", MAX_FIELDS)]
    if len(pairs) > MAX_FIELDS:
        raise ClientError(_TOO_MANY)
    if any(len(key) > _LONGEST_NAME for key, _, _ in pairs):
        raise ClientError("a form field's name is over 1 KiB; shorten it")
    values = [value for key, _, value in pairs if FIELD_NAMES[_as_text(_unescape(key))] == name]
    if sum(map(len, values)) > _LONGEST_VALUE:
        raise ClientError("a form field that a limit counts by is over 256 KiB; shorten it")
    return [_as_text(_unescape(value)) for value in values]


class _Part:
    def __init__(self) -> None:
        self.head = bytearray()
        self.content = bytearray()


def _split_parts(body: bytes, boundary: str) -> list[_Part]:
    parts: list[_Part] = []
    ended: list[bool] = []

    def add_to_head(data: bytes, start: int = 0, end: int | None = None) -> None:
        parts[-1].head += data[start:end]

    parser = MultipartParser(
        encode(boundary),
        {
            "on_part_begin": lambda: parts.append(_Part()),
            "on_header_field": add_to_head,
            "on_header_value": lambda data, start, end: add_to_head(b":" + data[start:end]),
            "on_header_end": lambda: add_to_head(b"\n"),
            "on_part_data": lambda data, start, end: parts[-1].content.extend(data[start:end]),
            "on_end": lambda: ended.append(True),
        },
    )
    parser.write(body)
    if not ended:
        raise FormParserError
    return parts


def _multipart_fields(body: bytes, content_type: str) -> Iterator[tuple[str, bytes]]:
    boundaries = _parameters(_parsed_header("Content-Type", content_type), "boundary")
    try:
        (boundary,) = boundaries
        marks = body.count(b"--" + encode(boundary))
        if marks > MAX_FIELDS:
            raise ClientError(_TOO_MANY)
        parts = _split_parts(body, boundary)
        # Django also takes a boundary in the middle of a line, and so would see other parts.
        if marks != len(parts) + 1 or any(len(part.head) > _MAX_PART_HEAD for part in parts):
            raise FormParserError
    except ValueError:
        raise ClientError("the multipart body is malformed; check its boundaries") from None
    for part in parts:
        for name in _part_names(_as_text(bytes(part.head))):
            yield FIELD_NAMES[unquote(name)], bytes(part.content)


def _part_names(head: str) -> Iterator[str]:
    lines = [
        (k.strip().lower(), v.strip()) for k, _, v in (x.partition(":") for x in head.split("\n"))
    ]
    is_file = any("filename" in value and 'filename=""' not in value for _, value in lines)
    for name, value in lines:
        if name == "content-disposition":
            yield from _parameters(_parsed_header(name, value), "name")
        elif name == "content-type" and not is_file:
            _check_charset(_parsed_header(name, value))
        elif name == "content-transfer-encoding" and not (is_file or value in _PLAIN_ENCODINGS):
            raise ClientError("a form field has a transfer encoding; send it as it is", 415)
