"""Checks a client's name as an operator typed it. It may be misspelt, or be a key."""

import re

from gateway.config.digests import digest
from gateway.config.slips import bare_key, invisible_character
from gateway.control.change_list import BadChange
from gateway.control.subject_usage import find_client
from gateway.identity.caller import Client
from gateway.identity.provider import Unresolved
from gateway.identity.tokens import looks_like_token
from gateway.limiter.limiter import Limiter
from gateway.subjects import client_subject

UNKNOWN_CLIENT = "no client of that name is listed or was seen lately; check its spelling"

_LONGEST_NAME = 200
KEY_ID = re.compile("[0-9a-f]{16}")
_ACCEPTED_NAME = re.compile(f"key-{KEY_ID.pattern}")
_IS_KEY = "that is a key, not a client's name; `gateway ban --key` bans a key"


def named_client(limiter: Limiter, name: str) -> str:
    """Its subject. A name is stored and logged, so a key in its place is refused."""
    if not 0 < len(name) <= _LONGEST_NAME:
        raise BadChange(f"a client's name has 1 to {_LONGEST_NAME} characters")
    refuse_key(limiter, name)
    return client_subject(name)


def refuse_key(limiter: Limiter, name: str) -> None:
    for text in name, bare_key(name):
        if looks_like_token(text) or limiter.config.by_key.get(digest(text)):
            raise BadChange(_IS_KEY)


async def refuse_unlisted_key(limiter: Limiter, name: str, marked: bool = False) -> None:
    """Call it before a name is stored. It may be a key that the file does not list.

    A name that was `marked` with "@" is accepted even if that cannot be checked.
    """
    client, lookup = await find_client(limiter, name), limiter.authenticator.lookup
    if client and client.name == name:
        return
    if invisible := invisible_character(name, spaces=True):
        raise BadChange(f"the name holds {invisible}, perhaps from a web page; retype it")
    unsure = ""
    if limiter.settings.keys.unlisted == "accept":
        if not (client or _ACCEPTED_NAME.fullmatch(name)):
            unsure = "any text is a key here"
    elif lookup:
        for text in dict.fromkeys((name, bare_key(name), bare_key(name.rpartition("/")[2]))):
            answer = await lookup.ask(text)
            if isinstance(answer, Client) and answer.name != text:
                raise BadChange(_IS_KEY)
            if answer is Unresolved.UNANSWERED and not client:
                unsure = "the lookup service cannot say whether it is a key"
    if unsure and not marked:
        raise BadChange(
            f"no client of that name is listed or was seen lately, and {unsure}. Ban a key with"
            ' --key, or a client with "@" first; for other changes, list it as [clients.NAME]'
        )
