"""Says what is wrong with a file: where, with what value, and how to fix it."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, get_args, get_origin

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from gateway.config.section import Conflicts, Key
from gateway.config.values import ReadAs, WrittenFloat, suggest

_SECRET = re.compile(r"(?<!public_)key$|keys$|secret|token|passw|headers", re.IGNORECASE)
_SHOWN_LENGTH = 80

_FIXES = {
    "missing": "this is required",
    "string_type": "write it as text in quotes",
    "string_pattern_mismatch": "use up to 64 letters, digits or any of _ . : / -",
    "int_type": "write a whole number",
    "int_parsing": "write a whole number",
    "int_from_float": "write a whole number",
    "bool_type": "write true or false",
    "bool_parsing": "write true or false",
    "list_type": "this is a list of tables: head each with double brackets, as in [[routes]]",
    "dict_type": "this must be a table with names, as in [limits.NAME] or {{ NAME = ... }}",
    "greater_than_equal": "the least is {ge:,}",
    "less_than_equal": "the most is {le:,}",
}


class ConfigError(Exception):
    def __init__(self, problems: list[str]) -> None:
        super().__init__(problems)
        self.problems = problems

    def __str__(self) -> str:
        return "\n".join(self.problems)


@dataclass
class Document:
    """A file's content as written, before the environment is read into it, and its problems."""

    name: str
    content: dict[str, Any]
    zero_bytes: bool = False
    problems: list[str] = field(default_factory=list)
    overridden: set[Key] = field(default_factory=set)
    unreadable: set[Key] = field(default_factory=set)  # a variable failed, so report nothing more

    def report(self, key: Key, fix: str, show: bool = True) -> None:
        written, value = self._find(key)
        if written not in self.unreadable:
            shown = _show(written, value) if show else ""
            source = "the command line" if written[:2] in self.overridden else self.name
            self.problems.append(f"{source}: {_dotted(written)}{shown}: {fix}")

    def report_all(self, error: ValidationError, model: type[BaseModel]) -> None:
        for details in error.errors():
            for key, fix, show in _explain(details, model):
                self.report(key, fix, show)

    def _find(self, key: Key) -> tuple[Key, object]:
        """Skips the levels that the user left out by writing one value for a list or a table."""
        written: list[str | int] = []
        value: Any = self.content
        for part in key:
            if isinstance(value, dict) and isinstance(part, str):
                value = value.get(part)
            elif isinstance(value, list) and isinstance(part, int):
                value = value[part]
            elif value is not None:
                continue
            written.append(part)
        return tuple(written), value


def _explain(details: ErrorDetails, root: type[BaseModel]) -> Iterator[tuple[Key, str, bool]]:
    key = tuple(part for part in details["loc"] if part not in ("[key]", "[tier]", "[condition]"))
    kind, context = details["type"], details.get("ctx", {})
    cause = context.get("error")
    if isinstance(cause, Conflicts):
        for inner, fix in cause.conflicts:
            yield (*key, *inner), fix, True
    elif kind == "extra_forbidden":
        known = _keys_beside(key, root)
        hint = suggest(str(key[-1]), known)
        if len(key) == 1 and (home := _section_with(str(key[0]), root)):
            hint = f"it belongs under [{home}]; "
        # Under a name that we do not know, any text might be a secret.
        harmless = isinstance(details["input"], int) or (hint and not _SECRET.search(hint[:-3]))
        yield key, f"unknown key; {hint}the keys here are {', '.join(known)}", bool(harmless)
    elif kind == "literal_error":
        choices = re.findall("'(.*?)'", context["expected"])
        hint = suggest(str(details["input"]), choices)
        yield key, f"{hint}the choices are {', '.join(choices)}", True
    elif kind == "model_type":
        yield key, _table_fix(key), False
    else:
        fix = _FIXES[kind].format(**context) if kind in _FIXES else str(cause or details["msg"])
        yield key, fix, kind != "dict_type"


def _table_fix(key: Key) -> str:
    if len(key) == 2 and key[0] in ("limits", "upstreams", "clients"):
        return f"each of the {key[0]} is a table with a name of its own, as in [{key[0]}.NAME]"
    if {"match", "unless", "costs", "routes"} & set(key):
        return 'this must be a table of conditions, such as { path = "/login" }'
    return "this must be a table, such as { key = value }"


def _section_with(name: str, root: type[BaseModel]) -> str | None:
    for section, info in root.model_fields.items():
        if name in next(_models_in(info.annotation)).model_fields:
            return f"{section}.NAME" if get_origin(info.annotation) is dict else section
    return None


def _keys_beside(key: Key, model: type[BaseModel]) -> list[str]:
    parts = iter(key[:-1])
    for part in parts:
        if isinstance(part, str):
            annotation = model.model_fields[part].annotation
            if get_origin(annotation) is dict:
                next(parts)  # the user's own name for the table
            model = next(_models_in(annotation))
    return [info.alias or name for name, info in model.model_fields.items()]


def _models_in(annotation: Any) -> Iterator[type[BaseModel]]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for argument in [annotation.parts] if isinstance(annotation, ReadAs) else get_args(annotation):
        yield from _models_in(argument)


def _dotted(key: Key) -> str:
    text = ""
    for part in key:
        if isinstance(part, int):
            text += f"[{part}]"
        else:
            text += "." + (part if re.fullmatch(r"[\w-]+", part) else json.dumps(part))
    return text.lstrip(".")


def _show(key: Key, value: object) -> str:
    if value is None or isinstance(value, dict):
        return ""
    if isinstance(value, list) and any(isinstance(item, dict | list) for item in value):
        return ""
    # The first part is a section, and the second may be the user's name for a table.
    unnamed = "admin", "events", "keys", "server", "store", "visitors"
    options = key[1:] if key[0] in unnamed else key[2:]
    secret = any(_SECRET.search(str(part)) for part in options)
    if secret and not isinstance(value, bool) and not re.fullmatch(r"\$\{\w+\}", str(value)):
        return " = <hidden>"
    if isinstance(value, WrittenFloat):
        return f" = {value.text[:_SHOWN_LENGTH]}"
    text = json.dumps(value, default=str, ensure_ascii=False)
    if "url" in options or "lookup" in options or "://" in text or "PRIVATE KEY" in text:
        text = json.dumps(_without_credentials(str(value)), ensure_ascii=False)
    return f" = {text if len(text) <= _SHOWN_LENGTH else text[:_SHOWN_LENGTH] + '...'}"


def _without_credentials(url: str) -> str:
    """Only what is surely a scheme, a host, a port or a path. A password may be anywhere else."""
    plain = re.fullmatch(r"([\w+]+:/*)?(.*@)?([\w.-]+(?::\d+)?(?:/[\w./-]*)?)(\?.*)?", url)
    if not plain:
        return "<hidden>"
    scheme, credentials, place, query = plain.groups("")
    return scheme + "<hidden>@" * bool(credentials) + place + "?<hidden>" * bool(query)
