"""What is kept for each idempotency key: how far its call has come, and then its answer."""

import json
import re
from typing import Literal, NamedTuple, Self

from gateway.control import audit
from gateway.limiter.limiter import Limiter
from policies.audit.model import Claim
from policies.stores.ledger import Cursor


class CallState(NamedTuple):
    """Its fields, in this order, are the stored format."""

    entry: str  # the id of the call's audit entry
    stage: Literal["running", "unconfirmed", "done"]
    text: str = ""  # when done, the answer; when running, random, so that each write differs
    content_type: str = ""

    def encode(self) -> str:
        return json.dumps(self, separators=(",", ":"))

    @classmethod
    def decode(cls, text: str) -> Self:
        return cls(*json.loads(text)[: len(cls._fields)])


def without_name(encoded: str, name: str) -> str:
    """Masks a client's name in the answer. Deleting the answer would let a retry run again."""
    if not encoded or (state := CallState.decode(encoded)).stage != "done":
        return encoded
    answer = json.loads(state.text)
    masked = _masked(answer, audit.name_pattern(name))
    return encoded if masked == answer else state._replace(text=json.dumps(masked)).encode()


def _masked(value: object, name: re.Pattern[str]) -> object:
    if isinstance(value, dict):
        return {key: _masked(each, name) for key, each in value.items()}
    if isinstance(value, list):
        return [_masked(each, name) for each in value]
    return name.sub(audit.FORGOTTEN, value) if isinstance(value, str) else value


async def forget(limiter: Limiter, name: str, cursor: Cursor) -> Cursor:
    """Masks a client's name in one page of the stored answers."""
    store = audit.store_of(limiter)
    states, cursor = await store.read_claims(cursor)
    for key, old in states.items():
        if (new := without_name(old, name)) != old:
            await store.write([], Claim(key, old, new))
    return cursor
