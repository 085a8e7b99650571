"""From files to one checked Config, or to every problem at once."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from typing import Any, TypeVar

import tomli
from pydantic import ValidationError

from gateway.config.admin import Admin
from gateway.config.client_index import ClientIndex, Listing
from gateway.config.endpoints import MEMORY_URLS
from gateway.config.hashing import config_hash
from gateway.config.limits import Numbers
from gateway.config.problems import ConfigError, Document
from gateway.config.schema import ClientsFile, Settings
from gateway.config.section import Key, Section
from gateway.config.slips import invisible_character
from gateway.config.syntax import syntax_fix
from gateway.config.values import Surroundings, file_in, suggest, written_float

STARTER = files("gateway.config").joinpath("starter.toml").read_text("utf-8")

_VARIABLE = re.compile(r"\$\$\{|\$\{(?:(\w+)(?::-([^}]*))?\})?")
# Refused, since token = "$TOKEN" would otherwise make those six characters the secret.
_UNBRACED = re.compile(r"(?<!\S)\$[A-Z_][A-Z0-9_]+(?!\S)")

Model = TypeVar("Model", bound=Section)
Overrides = dict[str, Any]  # for [server], from the command line


@dataclass(frozen=True)
class Config:
    settings: Settings  # without its clients, which are in the indexes
    by_key: ClientIndex  # by a key's digest
    by_name: ClientIndex
    tiers: frozenset[str]  # those that listings state
    empty_files: frozenset[str]  # of zero bytes
    hash: str

    def listed(self, name: str) -> Listing | None:
        return self.by_name.get(name.encode(errors="replace"))


class _AdminOnly(Section):
    admin: Admin


def load(path: Path, overrides: Overrides | None = None) -> Config:
    return build(read(path), path.absolute().parent, overrides)


def load_admin(path: Path, with_token: bool) -> Admin:
    """Only [admin]: asking a running gateway needs none of the file's other secrets."""
    document = read(path)
    admin = dict(_table(document.content, "admin"))
    named = _table(admin, "tokens")
    # An operator's environment may have the variable of only their own token.
    admin["tokens"] = {name: each for name, each in named.items() if _expands(each)}
    if not with_token:
        admin |= {"token": "", "tokens": {}}
    content = {"admin": _expand(document, admin, ("admin",))}
    part = _validate(document, content, _AdminOnly, Surroundings(path.absolute().parent))
    if document.problems or not part:
        raise ConfigError(document.problems)
    return part.admin


def _expands(value: object) -> bool:
    _expand(trial := Document("", {}), value, ("admin",))
    return not trial.problems


def read(path: Path) -> Document:
    try:
        text = path.read_text("utf-8-sig")
        return Document(
            str(path), tomli.loads(text, parse_float=written_float), zero_bytes=not text
        )
    except FileNotFoundError:
        problem = "no such file; `gateway init` writes a starter, and -c names another"
    except OSError as error:
        problem = f"cannot be read: {error.strerror}"
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        problem = f"is not UTF-8 text, from line {line}; save it as UTF-8"
    except RecursionError:
        problem = "is nested too deeply"
    except tomli.TOMLDecodeError as error:
        problem = f"is not valid TOML: {error}; {syntax_fix(error)}"
    raise ConfigError([f"{path}: {problem}"])


def build(document: Document, folder: Path, overrides: Overrides | None = None) -> Config:
    if overrides and isinstance(server := document.content.setdefault("server", {}), dict):
        server.update(overrides)
        document.overridden = {("server", key) for key in overrides}
    content = _expand(document, document.content)
    surroundings = _survey(content, folder)
    # Validated separately, so that an error in another section does not hide theirs.
    own_clients = {"clients": content.pop("clients", {})}
    settings = _validate(document, content, Settings, surroundings)
    parts = [(document, _validate(document, own_clients, ClientsFile, surroundings))]
    name = _table(content, "keys").get("file")
    path = file_in(folder, name) if isinstance(name, str) else None
    # If the settings are valid the file was there, and one that has gone since is an error.
    if path and (settings or path.is_file()):
        try:
            extra = read(path)
        except ConfigError as error:
            document.problems += error.problems
        else:
            more = _validate(extra, _expand(extra, extra.content), ClientsFile, surroundings)
            parts.append((extra, more))
    by_key, by_name = _index_clients(parts, settings)
    if problems := [problem for part, _ in parts for problem in part.problems]:
        raise ConfigError(problems)
    assert settings
    tiers = frozenset(tier for _, tier, _, _ in by_name.values() if tier)
    empty_files = frozenset(part.name for part, _ in parts if part.zero_bytes)
    hashed = config_hash(content | own_clients, settings)
    return Config(settings, ClientIndex(by_key), ClientIndex(by_name), tiers, empty_files, hashed)


def _expand(document: Document, value: Any, key: Key = ()) -> Any:
    """Read the environment into every string, and report what would silently never match."""
    if isinstance(value, dict):
        return {name: _expand(document, item, (*key, name)) for name, item in value.items()}
    if isinstance(value, list):
        return [_expand(document, item, (*key, index)) for index, item in enumerate(value)]
    if not isinstance(value, str) or ("$" not in value and value.isascii()):
        return value
    fixes = ["a variable needs braces, as in ${NAME}"] if _UNBRACED.search(value) else []

    def substitute(found: re.Match[str]) -> str:
        name, default = found.groups()
        if found[0] == "$${":
            return "${"
        if not name:
            fixes.append("write ${NAME} or ${NAME:-default}, or $${ for the characters themselves")
        elif default is not None:
            return os.environ.get(name) or default
        elif name not in os.environ:
            fixes.append(f"set {name} in the environment, or write ${{{name}:-default}}")
        return os.environ.get(name or "", "")

    expanded = _VARIABLE.sub(substitute, value)
    if invisible := invisible_character(expanded):
        fixes.append(f"it holds {invisible}, perhaps from a web page; retype it")
    if fixes:
        document.report(key, "; ".join(fixes))
        document.unreadable.add(key)
    return expanded


def _table(content: dict[str, Any], name: str) -> dict[str, Any]:
    table = content.get(name)
    return table if isinstance(table, dict) else {}


def _survey(content: dict[str, Any], folder: Path) -> Surroundings:
    return Surroundings(
        folder,
        upstreams=list(_table(content, "upstreams")),
        has_redis=str(_table(content, "store").get("url", "memory")).strip() not in MEMORY_URLS,
        knows_clients=bool(
            content.get("clients")
            or _table(content, "keys").keys() & {"unlisted", "file", "lookup", "jwt"}
        ),
        has_claims=bool(_table(content, "keys").keys() & {"lookup", "jwt"}),
        has_visitors="visitors" in content,
        keys_have_scheme="authorization" in str(_table(content, "keys").get("from")).lower(),
    )


def _validate(
    document: Document, content: object, model: type[Model], surroundings: Surroundings
) -> Model | None:
    try:
        return model.model_validate(content, context=surroundings)
    except ValidationError as error:
        document.report_all(error, model)
        return None


def _index_clients(
    parts: list[tuple[Document, ClientsFile | None]], settings: Settings | None
) -> tuple[dict[bytes, Listing], dict[bytes, Listing]]:
    by_key: dict[bytes, Listing] = {}
    by_name: dict[bytes, Listing] = {}
    tiers: dict[str | None, str | None] = {}
    for document, part in parts:
        for name, client in part.clients.items() if part else ():
            if name.encode() in by_name:
                document.report(("clients", name), f"it is in {parts[0][0].name} too; keep one")
            own = (
                tuple(_own_numbers(document, name, client.limits, settings))
                if client.limits and settings
                else ()
            )
            listing = name, tiers.setdefault(client.tier, client.tier), client.billing_day, own
            by_name[name.encode()] = listing
            for index, key in enumerate(client.keys):
                if (owner := by_key.setdefault(key, listing)[0]) != name:
                    fix = f"client {owner} has this key too; give each its own"
                    document.report(("clients", name, "keys", index), fix)
    return by_key, by_name


def _own_numbers(
    document: Document, client: str, written: dict[str, Any], settings: Settings
) -> Iterator[tuple[str, Numbers | None]]:
    for name, value in written.items():
        try:
            if name not in settings.limits:
                known = ", ".join(settings.limits) or "none"
                raise ValueError(f"{suggest(name, settings.limits)}the limits are {known}")
            yield name, settings.limits[name].own_numbers(value)
        except ValueError as error:
            document.report(("clients", client, "limits", name), str(error))
