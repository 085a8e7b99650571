"""The audit trail's records, and what keeps keys and forgotten names out of them."""

import contextlib
import json
import re
from collections.abc import Callable
from ipaddress import ip_network
from typing import NamedTuple, Self

import structlog

from gateway.config.digests import digest
from gateway.control.change_list import Shown, timestamp
from gateway.control.subject_usage import is_client
from gateway.identity.tokens import looks_like_token
from gateway.limiter.bans import hashed_key
from gateway.limiter.limiter import Limiter
from gateway.subjects import HASHED, display
from policies.audit.file import FileAudit
from policies.audit.model import MAX_ENTRIES, PAGE, AuditStore, Claim, Entry, Written, time_of
from policies.audit.redis import RedisAudit
from policies.model import StoreUnavailable
from policies.stores.fleet.store import FleetStore
from policies.stores.ledger import Cursor

FORGOTTEN = "(forgotten)"
LONGEST_TEXT = 256  # a name or a reason, with room for what is around it

_KEY_HASH = re.compile(f"{HASHED}[0-9a-f]{{24}}|sha256:[0-9a-f]{{64}}", re.I)
_WORD = re.compile(r"""[^\s"',;()<>]+""")

log = structlog.get_logger()


class Record(NamedTuple):
    """Its fields, in this order, are the stored format. New ones go last, with a default."""

    token: str
    address: str
    action: str
    who: str
    details: dict[str, str]
    reason: str
    confirmed: bool  # False from before the change is made until the store has confirmed it

    def encode(self) -> str:
        return json.dumps(self, separators=(",", ":"))

    @classmethod
    def decode(cls, text: str) -> Self:
        return cls(*json.loads(text)[: len(cls._fields)])

    def with_texts(self, edit: Callable[[str], str]) -> Self:
        """With each text that the caller wrote passed through `edit`."""
        details = {name: edit(text) for name, text in self.details.items()}
        return self._replace(who=edit(self.who), details=details, reason=edit(self.reason))


def show(id: str, text: str) -> Shown:
    return {"id": id, "time": timestamp(time_of(id)), **Record.decode(text)._asdict()}


def hashed(key: str) -> str:
    """As `gateway bans` shows a key."""
    return display(hashed_key(key))


def store_of(limiter: Limiter) -> AuditStore:
    if isinstance(store := limiter.store, FleetStore):
        return RedisAudit(store.client)
    return FileAudit(limiter.settings.store.file)


def _conflict(written: Written) -> str | None:
    if written.dropped:
        log.warning("audit_full", dropped=written.dropped, kept=MAX_ENTRIES)
    return written.conflict


async def write(limiter: Limiter, entries: list[Entry], claim: Claim | None) -> str | None:
    """Returns the claim's state if it was not as expected, and nothing was written."""
    return _conflict(await store_of(limiter).write(entries, claim))


async def add(limiter: Limiter, entries: list[Entry]) -> None:
    _conflict(await store_of(limiter).add(entries))


async def read(limiter: Limiter, after: str) -> list[Entry]:
    return await store_of(limiter).read(after)


async def without_keys(limiter: Limiter, record: Record) -> Record:
    """Nothing has checked the call yet, so an unknown `who` may be a key sent by mistake."""

    def hide(word: re.Match[str]) -> str:
        for text in word[0], word[0].rstrip(".:"), word[0].partition("=")[2]:
            if text and (looks_like_token(text) or limiter.config.by_key.get(digest(text))):
                return word[0].replace(text, hashed(text))
        return word[0]

    if record.who and not await _is_name(limiter, record.who):
        record = record._replace(who=hashed(record.who))
    return record.with_texts(lambda text: _WORD.sub(hide, text)[:LONGEST_TEXT])


async def _is_name(limiter: Limiter, who: str) -> bool:
    with contextlib.suppress(ValueError):
        return bool(_KEY_HASH.fullmatch(who) or ip_network(who, strict=False))
    with contextlib.suppress(StoreUnavailable):
        return await is_client(limiter, who)
    return False


def name_pattern(name: str) -> re.Pattern[str]:
    """Finds a client's name, or its hash, where it stands as a word."""
    spellings = "|".join(map(re.escape, (name, hashed(name))))
    return re.compile(rf"(?<![\w-])(?<!\w[.@])({spellings})(?![.@]?[\w-])")


def without_name(text: str, name: str) -> str:
    """An encoded record, with a client's name masked."""
    spellings, word = (name, hashed(name)), name_pattern(name)
    record = Record.decode(text)
    masked = record.with_texts(lambda each: word.sub(FORGOTTEN, each))
    parts = record.who, *record.who.split("|")
    if not any(part in spellings or part.rpartition("/")[0] == name for part in parts):
        masked = masked._replace(who=record.who)  # "acme labs" is not "acme"
    return text if masked == record else masked.encode()


async def forget(limiter: Limiter, name: str, cursor: Cursor) -> Cursor:
    """Masks a client's name in one page of the trail."""
    page = await store_of(limiter).read(cursor or "")
    changed = [(id, new) for id, old in page if (new := without_name(old, name)) != old]
    if changed:
        await store_of(limiter).write(changed)
    return page[-1][0] if len(page) == PAGE else None
