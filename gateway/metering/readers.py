"""Finds an LLM's usage, or its error, among the documents of a response."""

from collections.abc import Iterable
from typing import Any

from gateway.metering import shapes
from gateway.metering.scanner import Path, value_at
from gateway.metering.tokens import Usage, has_counts, model_in, usage_of

_MAX_FIELDS = 256  # that are carried from one event to the next
_TYPE_NAMES = ("type", "event_type")
_IN_HOLDER = shapes.USAGE_NAMES + shapes.MODEL_NAMES + shapes.BESIDE_USAGE
_OUTERMOST = frozenset(shapes.HOLDERS + shapes.USAGE_NAMES + shapes.BESIDE_USAGE)
_USAGE_PATHS: list[Path] = [(name,) for name in _IN_HOLDER + _TYPE_NAMES]
_USAGE_PATHS += [(holder, name) for holder in shapes.HOLDERS for name in _IN_HOLDER]
_ERROR_PATHS: list[Path] = [("error",), ("response", "error")]


def _report(document: Any) -> tuple[dict[str, Any], str] | None:
    """Its usage's fields and their model, if it has any."""
    if not isinstance(document, dict) or _OUTERMOST.isdisjoint(document):
        return None
    for holder in [document, *map(document.get, shapes.HOLDERS)]:
        if isinstance(holder, dict):
            fields = {name: holder[name] for name in shapes.BESIDE_USAGE if name in holder}
            for name in shapes.USAGE_NAMES:
                if isinstance(usage := holder.get(name), dict):
                    fields.update(usage)
            if has_counts(fields):
                given = {name: value for name, value in fields.items() if value is not None}
                return given, model_in(holder)
    return None


def _type_of(document: dict[str, Any]) -> Any:
    return document.get("type") or document.get("event_type")


class UsageReader:
    """Keeps each field's last value, as a stream's are cumulative."""

    def __init__(self) -> None:
        self.paths = _USAGE_PATHS
        self.clues = shapes.CLUES
        self.unwraps = True
        self.is_complete = False  # if the response ends here
        self.is_last = False  # no more usage is to come
        self._fields: dict[str, Any] = {}
        self._model = ""
        self._tools: set[str] = set()

    def read(self, from_last: Iterable[Any]) -> None:
        found: dict[str, Any] = {}
        for document in from_last:
            if report := _report(document):
                kind = _type_of(document)
                if not found:
                    self.is_complete = kind != shapes.FIRST_EVENT
                    self.is_last = kind in shapes.LAST_EVENTS or document.get("choices") == []
                found, self._model = report[0] | found, report[1] or self._model
                if kind != shapes.UPDATING_EVENT or len(found) > _MAX_FIELDS:
                    break
        if found:
            self._fields = found if len(self._fields) > _MAX_FIELDS else self._fields | found

    def note_tools(self, batch: bytes) -> None:
        """Within a string its quotes would be escaped, so text that names a tool is no match."""
        for clue, names in shapes.TOOL_MARKS.items():
            if clue in batch:
                self._tools.update([name for name in names if b'"%b"' % name.encode() in batch])

    @property
    def has_report(self) -> bool:
        return bool(self._fields)

    def usage(self) -> Usage:
        usage = usage_of(self._fields, self._model)
        for tool in sorted(self._tools):
            if shapes.COUNTED_TOOLS.get(tool, "") not in self._fields:
                usage.unpriced.append(tool)
        return usage


class ErrorReader:
    def __init__(self) -> None:
        self.paths = _ERROR_PATHS
        self.clues = (b'"error"',)
        self.unwraps = True
        self.found = False

    def read(self, from_last: Iterable[Any]) -> None:
        for document in from_last:
            if isinstance(document, dict) and (
                _type_of(document) == "error"
                or any(value_at(document, path) for path in _ERROR_PATHS)
            ):
                self.found = True
                return
