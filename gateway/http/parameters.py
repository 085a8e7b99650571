"""Reads named values from a query, a Cookie header and a form. Raises ClientError."""

import re
from collections import defaultdict
from typing import NamedTuple

from gateway.http.errors import ClientError
from gateway.http.escapes import as_text, percent_decoded, unquoted
from gateway.http.fields import encode
from gateway.http.multipart import MAX_FIELDS, TOO_MANY, check_charset, multipart_fields
from gateway.http.spelling import FIELD_NAMES, fold_name
from policies.cache import BoundedCache

# Of a query, or of the cookies. These are read on the loop, once for each name that is wanted.
MAX_HEAD_FIELDS = 2000

# Only names and the wanted field are decoded, within these bounds.
_LONGEST_NAME = 1024
_LONGEST_VALUE = 256 * 1024
_COOKIE_ESCAPE = re.compile(r"\\(?:([0-3][0-7]{2})|(.))")


def _unescape(text: bytes) -> str:
    return as_text(percent_decoded(text.replace(b"+", b" ")))


def _escaped_name(name: bytes) -> str:
    return fold_name(_unescape(name))


_ESCAPED_NAMES = BoundedCache(4096, _escaped_name)


def query_values(query: str, name: str) -> list[str]:
    # Some servers end the query at a "#".
    pairs = encode(query).replace(b"#", b"&").split(b"&", MAX_HEAD_FIELDS)
    if len(pairs) > MAX_HEAD_FIELDS:
        raise ClientError(f"the query has over {MAX_HEAD_FIELDS:,} fields; send fewer")
    values = []
    for pair in pairs:
        key, _, value = pair.partition(b"=")
        if _ESCAPED_NAMES[key] == name:
            values.append(_unescape(value))
    return values


def cookie_values(lines: list[str], name: str) -> list[str]:
    cookies = ";".join(lines).split(";", MAX_HEAD_FIELDS)
    if len(cookies) > MAX_HEAD_FIELDS:
        raise ClientError(f"there are over {MAX_HEAD_FIELDS:,} cookies; clear this site's cookies")
    values = []
    for cookie in cookies:
        key, _, value = cookie.partition("=")
        if FIELD_NAMES[unquoted(key) if "%" in key else key] == name:
            value = value.strip().strip('"')
            if "\\" in value:  # as Python's frameworks read it
                value = _COOKIE_ESCAPE.sub(lambda m: m[2] or chr(int(m[1], 8)), value)
            values.append(unquoted(value))
    return values


class Form(NamedTuple):
    fields: dict[str, list[bytes]]  # by folded name
    escaped: bool  # whether the values are still URL-encoded


def form_fields(body: bytes, content_type: str) -> Form:
    """A body of any other type has none. One with no type is a form to Rack."""
    kind = content_type.lower()
    fields: defaultdict[str, list[bytes]] = defaultdict(list)
    if kind and not kind.startswith(("application/x-www-form-urlencoded", "multipart/")):
        return Form(fields, False)
    check_charset(content_type)
    if kind.startswith("multipart/"):
        for name, content in multipart_fields(body, content_type):
            fields[FIELD_NAMES[name]].append(content)
        return Form(fields, False)
    pairs = body.split(b"&", MAX_FIELDS)
    if len(pairs) > MAX_FIELDS:
        raise ClientError(TOO_MANY)
    # So many names would only push the usual ones out of the cache.
    name_of = _ESCAPED_NAMES.__getitem__ if len(pairs) <= MAX_HEAD_FIELDS else _escaped_name
    for pair in pairs:
        key, _, value = pair.partition(b"=")
        if len(key) > _LONGEST_NAME:
            raise ClientError("a form field's name is over 1 KiB; shorten it")
        fields[name_of(key)].append(value)
    return Form(fields, True)


def form_values(form: Form, name: str) -> list[str]:
    values = form.fields.get(name, [])
    if form.escaped and sum(map(len, values)) > _LONGEST_VALUE:
        raise ClientError("a form field that a limit counts by is over 256 KiB; shorten it")
    return [_unescape(value) if form.escaped else as_text(value) for value in values]
