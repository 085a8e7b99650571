"""What an operator's typed text names. It may be a key, so it comes in a header, not the URL."""

import asyncio
import contextlib
from ipaddress import ip_network
from itertools import combinations
from typing import Any
from urllib.parse import unquote

from aiohttp import web

from gateway.admin.common import AdminError, ask_one, needs
from gateway.control import ban_actions, key_bans
from gateway.control.change_list import BadChange
from gateway.control.subject_usage import Who, find_client, usage_of
from gateway.identity.caller import Client
from gateway.identity.provider import key_id
from gateway.identity.tokens import looks_like_token
from gateway.limiter.limiter import Limiter
from gateway.subjects import display, key_subject
from policies.changes.follower import Follower

_MOST_KEYS = 1000
_MOST_PARTS = 6  # of a compound subject, among which a client's name is looked for


def search_text(request: web.Request) -> str:
    return unquote(request.headers.get("Search", "")).strip()


@needs("read")
async def route(request: web.Request) -> web.Response:
    if not (text := search_text(request)):
        raise AdminError(400, "bad_request", "put the text in a Search header, percent-encoded")
    return web.json_response(await ask_one(request, "run_with_follower", _identify, text))


async def _identify(limiter: Limiter, follower: Follower, text: str) -> dict[str, Any]:
    client = await find_client(limiter, text)
    if client and client.name == text:
        return {"kind": "subject", "who": text, "keys": await _keys_of(limiter, client)}
    if text in limiter.settings.limits:
        return {"kind": "limit", "who": text}
    try:
        bans, problem = await ban_actions.listing(limiter, follower, text, 1), None
    except BadChange as error:
        bans, problem = {"total": 0}, str(error)
    if not problem and (bans["total"] or key_bans.written_hash(text) or _is_range(text)):
        return {"kind": "subject", "who": text}
    banned = None
    with contextlib.suppress(BadChange):  # it is several words
        key = key_bans.read_key(text, limiter.config)
        listing = await ban_actions.listing(limiter, follower, key_bans.as_hash(key), 1)
        banned, owner = listing.get("own"), await key_bans.client_of(limiter, key)
        if owner or looks_like_token(key):
            return {"kind": "key", "client": owner, "banned": banned}
    usage = await usage_of(limiter, Who(text))
    if usage["kind"] == "other":
        for name in [name for name, each in usage["limits"].items() if each["used"]]:
            # As the lists show it, which for a secret is its hash.
            subject = limiter.router.extractors[name].named(text, None)[-1]
            return {"kind": "subject", "who": display(subject)}
    if usage["known"] and not (client and problem and "|" not in text):
        return {"kind": "subject", "who": text}
    return {
        "kind": "unknown",
        "problem": problem,
        "suggestions": await _similar(limiter, text),
        "banned": banned,
    }


async def _keys_of(limiter: Limiter, client: Client) -> list[str]:
    """By their ids: those that are listed, and those that this worker has seen lately."""
    seen = (each for source in limiter.authenticator.providers for each in source.known_clients())
    subjects = {each.key_subject for each in seen if each.name == client.name and each.key_subject}
    if limiter.config.listed(client.name):
        for part in limiter.config.by_key.parts():
            own = (hashed for hashed, listing in part.items() if listing[0] == client.name)
            subjects.update(key_subject(client.subject, key_id(hashed)) for hashed in own)
            await asyncio.sleep(0)
    return sorted(map(display, subjects))[:_MOST_KEYS]


def _is_range(text: str) -> bool:
    with contextlib.suppress(ValueError):
        return bool(ip_network(text, strict=False))
    return False


async def _similar(limiter: Limiter, text: str) -> list[str]:
    parts = text.split("|")[:_MOST_PARTS]
    joined = ("|".join(parts[a:b]) for a, b in combinations(range(len(parts) + 1), 2))
    names = dict.fromkeys((text.lower(), text.upper(), text.title(), text.capitalize(), *joined))
    clients = [await find_client(limiter, name) for name in names]
    return list(dict.fromkeys(client.name for client in clients if client))
