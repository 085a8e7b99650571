"""Splits a multipart form into its fields. Raises ClientError.

It is strict, since frameworks differ on what is malformed, and would see other fields there. The
libraries for this step through a part's head in Python, and `email` takes quadratic time over a
header's parameters.
"""

import re
from collections.abc import Iterator

from gateway.http.errors import ClientError
from gateway.http.escapes import as_text, percent_decoded
from gateway.http.fields import encode

MAX_FIELDS = 10_000
TOO_MANY = f"the form has over {MAX_FIELDS:,} fields; send fewer"

_LONGEST_BOUNDARY = 256  # RFC 2046 allows 70
_MAX_PART_HEAD = 8 * 1024
_CHARSETS = ("utf-8", "utf8", "us-ascii", "iso-8859-1")
# These write one ASCII character with others, so valid JSON can hide a value in them.
_RESPELLING = re.compile(r"utf7|^u7|escape|^hz|punycode|idna")
_PLAIN_ENCODINGS = ("7bit", "8bit", "binary")
_MALFORMED = "the multipart body is malformed; check its boundaries"

_PART_HEAD = re.compile(rb"[ \t]*+((?:\r\n[!#$%&'*+.^_`|~0-9A-Za-z-]++:[^\r\n]*+)*+)\r\n\r\n")
_CONTENT_FIELD = re.compile(r"\ncontent-(disposition|type|transfer-encoding):([^\r]*+)", re.I)
# Also within another parameter's quotes, since frameworks differ on where those end.
_PARAMETERS = {
    name: re.compile(
        rf'(?:^|;)\s*+{name}(?:\*(\d{{1,4}}))?(\*?)\s*+=\s*+(?=(?:"((?:[^"\\]++|\\.)*+)"|([^;]*+)))',
        re.IGNORECASE,
    )
    for name in ("name", "charset", "boundary")
}


def _parameter(header: str, name: str) -> set[str]:
    """All its values, since frameworks differ on which of two counts."""
    values, sections = set(), []
    for number, extended, quoted, bare in _PARAMETERS[name].findall(header):
        value = quoted.replace("\\", "") if quoted else bare.strip()
        if extended:  # RFC 2231: charset'language'text
            *labels, value = value.split("'", 2)
            if labels and labels[0]:
                _check_known(labels[0])
            value = as_text(percent_decoded(encode(value)))
        if number:
            sections.append((int(number), value))
        else:
            values.add(value)
    if sections:  # joined by their numbers, or as they came
        values |= {"".join(text for _, text in order) for order in (sections, sorted(sections))}
    return values


def _check_known(charset: str) -> None:
    if charset.lower() not in _CHARSETS:
        raise ClientError("the form's charset cannot be read; send it as UTF-8", 415)


def check_charset(content_type: str) -> None:
    for charset in _parameter(content_type, "charset"):
        _check_known(charset)


def check_json_charset(content_type: str) -> None:
    """JSON has no charset parameter, and most servers ignore one. Express and aiohttp obey it."""
    for charset in _parameter(content_type, "charset"):
        if _RESPELLING.search(re.sub("[^a-z0-9]+", "", charset.lower())):
            raise ClientError("the body's charset cannot be read; send it as UTF-8", 415)


def multipart_fields(body: bytes, content_type: str) -> Iterator[tuple[str, bytes]]:
    """Each part's content, under every name that it may be taken to have."""
    for part in _parts(body, content_type):
        head = _PART_HEAD.match(part, 0, _MAX_PART_HEAD)
        # Django also takes a boundary in the middle of a line, and so would see other parts.
        if not head or not part.endswith(b"\r\n"):
            raise ClientError(_MALFORMED)
        content = part[head.end() : -2]
        for name in _part_names(as_text(head[1])):
            yield as_text(percent_decoded(encode(name))) if "%" in name else name, content


def _parts(body: bytes, content_type: str) -> list[bytes]:
    boundaries = _parameter(content_type, "boundary")
    if len(boundaries) != 1 or not 0 < len(boundary := boundaries.pop()) <= _LONGEST_BOUNDARY:
        raise ClientError(_MALFORMED)
    preamble, *parts = body.split(b"--" + encode(boundary), MAX_FIELDS + 1)
    if len(parts) > MAX_FIELDS:
        raise ClientError(TOO_MANY)
    epilogue = parts.pop() if parts else b""
    if preamble[-1:] not in b"\n" or not epilogue.startswith(b"--"):
        raise ClientError(_MALFORMED)
    if b"content-disposition" in (preamble + epilogue).lower():  # Django would find a part there
        raise ClientError(_MALFORMED)
    return parts


def _part_names(head: str) -> set[str]:
    names: set[str] = set()
    lines = [(field.lower(), value.strip()) for field, value in _CONTENT_FIELD.findall(head)]
    is_file = "filename" in head and any(
        field == "disposition" and "filename" in value and 'filename=""' not in value
        for field, value in lines
    )
    for field, value in lines:
        if field == "disposition":
            names |= _parameter(value, "name")
        elif field == "type" and not is_file:
            check_charset(value)
        elif not (is_file or value in _PLAIN_ENCODINGS):
            raise ClientError("a form field has a transfer encoding; send it as it is", 415)
    return names
