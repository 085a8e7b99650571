"""For each file that `gateway init` writes: what its users send, and what they are billed."""

import json
import time
from collections.abc import Callable
from decimal import Decimal
from functools import cache
from typing import NamedTuple

import jwt
from cryptography.hazmat.primitives.asymmetric import ec

from bench.proxies import gateway

USAGE = {"prompt_tokens": 200, "completion_tokens": 100}  # of every call to the model

_SIGNING_KEY = ec.generate_private_key(ec.SECP256R1())
_ISSUER, _AUDIENCE = "http://127.0.0.1/id", "http://127.0.0.1/api"
_HONEST_KEY, _HOSTILE_KEY = "soak-key-of-support", "soak-key-of-research"
_BROWSER = {"Accept": "text/html", "Sec-Fetch-Dest": "document", "User-Agent": "Mozilla/5.0"}
_FORM = {"Content-Type": "application/x-www-form-urlencoded"}
_JSON = {"Content-Type": "application/json"}
_CHAT = "/v1/chat/completions"


class Request(NamedTuple):
    method: str
    path: str
    headers: dict[str, str]
    body: str = ""


class Recipe(NamedTuple):
    init: tuple[str, ...]  # the arguments of `gateway init`
    honest: Callable[[int], Request]  # by serial number
    hostile: Request  # what is sent in a flood; the worst inputs go to its path too
    billed: str | None = None  # the honest client, if it has a quota
    price: Decimal = Decimal(1)  # of each of its requests


def key_set() -> dict:
    public = jwt.algorithms.ECAlgorithm.to_jwk(_SIGNING_KEY.public_key(), as_dict=True)
    return {"keys": [public | {"kid": "soak"}]}


def variables(origin: str) -> dict[str, str]:
    """Every address that a recipe calls is the mock origin's."""
    return {
        "GATEWAY_UPSTREAM": origin,
        "GATEWAY_EVENTS_URL": f"{origin}/hooks/gateway",
        "JWKS_URL": f"{origin}/jwks",
        "JWT_ISSUER": _ISSUER,
        "JWT_AUDIENCE": _AUDIENCE,
        "GATEWAY_ADMIN_TOKEN": gateway.TOKEN,
        "GATEWAY_EVENTS_SECRET": "soak" * 11,
        "PROVIDER_KEY": "soak-key-of-the-provider",
        "SUPPORT_KEY": _HONEST_KEY,
        "RESEARCH_KEY": _HOSTILE_KEY,
    }


def _bearer(key: str) -> dict[str, str]:
    return {"Authorization": f"Bearer {key}"}


@cache
def _user(name: str, organisation: str, plan: str) -> dict[str, str]:
    claims = {"sub": name, "org_id": organisation, "plan": plan, "iss": _ISSUER, "aud": _AUDIENCE}
    claims["exp"] = time.time() + 86_400
    return _bearer(jwt.encode(claims, _SIGNING_KEY, "ES256", {"kid": "soak"}))


def _item(serial: int) -> Request:
    return Request("GET", f"/items/{serial}", {})


def _customer(serial: int) -> Request:
    return _item(serial)._replace(headers=_user(f"user-{serial % 10}", "acme", "pro"))


def _chat(key: str, streams: bool, words: int = 20, most: int = 100) -> Request:
    messages = [{"role": "user", "content": "word " * words}]
    call = {"model": "gpt-4o", "stream": streams, "max_tokens": most, "messages": messages}
    return Request("POST", _CHAT, _bearer(key) | _JSON, json.dumps(call))


def _login(name: str) -> Request:
    return Request("POST", "/login", _BROWSER | _FORM, f"username={name}&password=secret")


def _reader(serial: int) -> Request:
    return _item(serial)._replace(headers=_BROWSER) if serial % 5 else _login(f"reader-{serial}")


RECIPES = {
    "starter": Recipe((), _item, Request("POST", "/exports/all", _JSON, "{}")),
    "saas": Recipe(
        ("saas",),
        _customer,
        Request("POST", "/items", _user("mallory", "initech", "free") | _JSON, "{}"),
        billed="acme",
    ),
    "llm": Recipe(
        ("llm",),
        lambda serial: _chat(_HONEST_KEY, streams=serial % 2 == 0),
        _chat(_HOSTILE_KEY, streams=True, words=4000, most=4000),
        billed="support",
        price=Decimal("0.0015"),
    ),
    "website": Recipe(("website",), _reader, _login("admin")),
}
