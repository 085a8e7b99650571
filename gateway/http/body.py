"""A request's body that was read before admission, parsed when a value is first asked for."""

import contextlib
import json
import math
import re
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, Final, TypeVar, cast

from gateway.config.sources import Source
from gateway.http.batch import Batch
from gateway.http.errors import ClientError, ErrorReply, HttpError
from gateway.http.json_body import Outline, find_all, outline_of, parse_json, pointer_steps
from gateway.http.large_json import HUGE_NUMBER
from gateway.http.multipart import check_json_charset
from gateway.http.parameters import form_fields, form_values
from gateway.http.request import NO_HEADERS, Headers
from gateway.http.spelling import FIELD_NAMES, fold_case

Result = TypeVar("Result")

MAX_BODY: Final = 32 * 1024 * 1024
# Stands for an array or an object, which the pattern "*" matches and no subject may be.
# If it is an array of one value, that value's text follows, since JavaScript takes ["a"] for "a".
CONTAINER: Final = "\uffff"
NULL: Final = "\ufffe"  # which counts as no value, and yet differs from a second one

_MOST_REPEATS: Final = 1000
_LONGEST_REPEATS: Final = 64 * 1024  # together
_OBJECT: Final = re.compile(rb"(?:\xef\xbb\xbf)?\s*\{")


class Body:
    """Asking one that is broken, or could not be read, raises HttpError."""

    def __init__(self, data: bytes, headers: Headers, error: ErrorReply | None = None) -> None:
        self.data = data
        self._headers = headers
        self._error = error
        self._batch: Batch | None = None
        self._known: dict[object, object] = {}

    @property
    def json(self) -> Any:
        """None if the body is empty."""
        return self._once("json", self._parse, parse_json) if self.data or self._error else None

    def values(self, source: Source) -> list[str]:
        """All that a `json:`, `form:` or `model` source names, with their letter case folded."""
        return self._once(source, self._find, source) if self.data or self._error else []

    @property
    def may_be_array(self) -> bool:
        return self.data[:1] not in b"{"

    @property
    def is_multipart(self) -> bool:
        """Not with a preamble, which a server that ignores the type could read as JSON."""
        return self.data.startswith((b"--", b"\r\n--")) and (
            self._content_type().lower().startswith("multipart/")
        )

    def batch(self, sources: Iterable[Source]) -> Batch | None:
        """If it is a JSON array, its items, with the values of these sources."""
        self.prepare(sources, as_json=False)
        return self._batch

    def prepare(self, sources: Iterable[Source], as_json: bool) -> None:
        """Do the work now, which a large body's caller does in a thread."""
        for source in sources:
            with contextlib.suppress(HttpError):
                self.values(source)
        with contextlib.suppress(HttpError):
            _ = as_json and self.json

    def drop_document(self) -> None:
        """The parsed JSON can be many times the body's size. The values found in it are kept."""
        if self._batch:
            self._batch.drop_document()
        self._known.pop("json", None)
        self._known.pop("outline", None)
        self._known.pop("form", None)

    def release(self) -> None:
        """It has been forwarded, and the response may take minutes."""
        self.data, self._known = b"", {}

    def _once(self, key: object, work: Callable[[Any], Result], argument: object) -> Result:
        if key not in self._known:
            try:
                self._known[key] = self._error or work(argument)
            except HttpError as error:
                self._known[key] = error.reply
        if isinstance(result := self._known[key], ErrorReply):
            raise HttpError(result)
        return cast(Result, result)

    def _parse(self, parser: Callable[[bytes], Any]) -> Any:
        for content_type in self._headers.getall("Content-Type", ()):
            if ";" in content_type:
                check_json_charset(content_type)
        return parser(self.data)

    def _find(self, source: Source) -> list[str]:
        if source.kind == "json":
            found = self._find_in_json(source, pointer_steps(source.name))
        elif source.kind == "model" and not self.is_multipart:
            found = find_all(self.json, ["model"])
        else:
            content_type = self._content_type()
            form = self._once("form", partial(form_fields, self.data), content_type)
            found = [*form_values(form, FIELD_NAMES[source.name or source.kind])]
            # Rails, Laravel and Express take the same field from JSON as from a form.
            if source.name and self._may_be_json(content_type.lower()):
                found += self._find_in_json(source, re.findall(r"[^\[\]]+", source.name))
        return _texts(source, found)

    def _find_in_json(self, source: Source, steps: Sequence[str]) -> list[Any]:
        if steps and "json" not in self._known:
            outline: Outline | None = self._once("outline", self._parse, outline_of)
            if outline:
                return outline.find_all(steps)
        document = self.json
        if document and isinstance(document, list) and steps and not steps[0].isdecimal():
            self._batch = self._batch or Batch(document)
            self._batch.read(source, steps, _json_text)
        return find_all(document, steps)

    def _may_be_json(self, content_type: str) -> bool:
        """Laravel looks for the word anywhere in the type, and FastAPI needs no type at all."""
        if "json" in content_type.partition(";")[0]:
            return True
        return ("json" in content_type or not content_type) and bool(_OBJECT.match(self.data))

    def _content_type(self) -> str:
        types = set(self._headers.getall("Content-Type", [""]))
        if len(types) > 1:
            raise ClientError("Content-Type is repeated; send it once")
        return types.pop()


def _texts(source: Source, found: list[Any]) -> list[str]:
    """Each different one once, and few enough that comparing them does not hold the loop."""
    if len(found) == 1:
        return [_json_text(found[0])]
    texts = list(dict.fromkeys(map(_json_text, found[:_MOST_REPEATS])))
    if len(found) > _MOST_REPEATS or (len(texts) > 1 and sum(map(len, texts)) > _LONGEST_REPEATS):
        raise ClientError(f"{source} is repeated; send it once")
    return texts


def _json_text(value: object) -> str:
    if isinstance(value, str):
        return fold_case(value)
    if isinstance(value, dict | list):
        while isinstance(value, list) and len(value) == 1:
            value = value[0]
        return CONTAINER if isinstance(value, dict | list) else CONTAINER + _json_text(value)
    if isinstance(value, float) and not math.isfinite(value):
        raise ClientError(HUGE_NUMBER)
    return NULL if value is None else json.dumps(value)


NO_BODY: Final = Body(b"", NO_HEADERS)
