"""Verifies JSON Web Tokens, against a secret, a public key or a provider's key set."""

import asyncio
import contextlib
import json
import time
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jwt
from cryptography.hazmat.primitives.asymmetric import ec, ed448, ed25519, rsa
from cryptography.hazmat.primitives.serialization import load_pem_public_key
from jwt.algorithms import OKPAlgorithm

from gateway.config.keys import ANY_AUDIENCE, Jwt
from gateway.identity.caller import Client
from gateway.identity.claims import find_claim, pick_claims, tier_from
from gateway.identity.provider import (
    IdentityProvider,
    Note,
    ServiceError,
    Unresolved,
    as_name,
    cache_key,
    ignore_note,
)
from gateway.summed_log import SummedLog
from policies.cache import BoundedCache
from policies.periods import ACCOUNT_DAY

MAX_VERIFIED = 50_000
# An issuer's clock may be ahead of ours. Expiry gets no such grace.
_CLOCK_SKEW = 30
_REFRESH_EVERY = 300.0
# However many tokens name a key that we lack, the provider is asked this often at most.
_FETCH_GAP = 1.0

_CURVES = {"secp256r1": "ES256", "secp384r1": "ES384", "secp521r1": "ES512", "secp256k1": "ES256K"}

_REASONS: dict[type[Exception], str] = {
    jwt.ExpiredSignatureError: "expired",
    jwt.ImmatureSignatureError: "not valid yet",
    jwt.InvalidIssuerError: "wrong issuer",
    jwt.InvalidAudienceError: "wrong audience",
}

# RFC 9864 names EdDSA by its curve. A key that is marked with either name takes both.
_EDWARDS = ("EdDSA", "Ed25519", "Ed448")
for _name in _EDWARDS:
    with contextlib.suppress(ValueError):  # PyJWT has it already
        jwt.register_algorithm(_name, OKPAlgorithm())


class _Key(NamedTuple):
    id: Any  # as the key set has it, which may not be text
    value: Any
    algorithms: list[str]


class _Rejected(Exception):
    """Its text is the reason, with nothing from the token."""


def looks_like_token(key: str) -> bool:
    return key.startswith("ey") and key.count(".") == 2


def _algorithms(key: object) -> list[str]:
    """The key's type decides, never the token: or a public key could be used as an HMAC secret."""
    if isinstance(key, str):
        return [f"HS{bits}" for bits in (256, 384, 512) if len(key.encode()) * 8 >= bits]
    if isinstance(key, rsa.RSAPublicKey):
        return ["RS256", "RS384", "RS512", "PS256", "PS384", "PS512"]
    if isinstance(key, ec.EllipticCurvePublicKey) and key.curve.name in _CURVES:
        return [_CURVES[key.curve.name]]
    if isinstance(key, ed25519.Ed25519PublicKey):
        return ["EdDSA", "Ed25519"]
    return ["EdDSA", "Ed448"] if isinstance(key, ed448.Ed448PublicKey) else []


class TokenVerifier(IdentityProvider):
    service = "jwks"
    uses_proxy = True

    def __init__(
        self, settings: Jwt, clock: Callable[[], float] = time.time, note: Note = ignore_note
    ) -> None:
        super().__init__(note)
        self._settings = settings
        self._clock = clock
        given: object = settings.secret
        if settings.public_key:
            given = load_pem_public_key(settings.public_key.pem.encode())
        self._keys = [_Key(None, given, _algorithms(given))] if given else []
        self.last_rejection = ""
        self._rejections: SummedLog | None = None  # an offline command logs none
        self._tiers: frozenset[str] = frozenset()
        self._verified = BoundedCache[str | bytes, tuple[Client, float]](MAX_VERIFIED)
        self._wanted = asyncio.Event()
        self._fetched = asyncio.Event()
        self._fetcher: asyncio.Task[None] | None = None

    def set_tiers(self, tiers: frozenset[str]) -> None:
        """The tiers that the file names, which decide what a list in `tier_claim` means."""
        if tiers != self._tiers:
            self._tiers = tiers
            self._verified.clear()

    def _expire_answers(self) -> None:
        self._verified.clear()

    def recall(self, key: str) -> Client | Unresolved | None:
        verified = self._verified.get(cache_key(key))
        if verified and self._clock() < verified[1]:
            return verified[0]
        try:
            answer = self._verify(key)
        except _Rejected as reason:
            self._verified.pop(cache_key(key), None)
            self._reject(str(reason))
            return None
        if answer is Unresolved.UNASKED and self.down:
            return Unresolved.UNANSWERED  # at once: the fetcher keeps trying by itself
        return answer

    async def ask(self, key: str) -> Client | Unresolved | None:
        self.start()
        self._wanted.set()
        await self._fetched.wait()
        answer = self.recall(key)
        if answer is not Unresolved.UNASKED:
            return answer
        self._reject("unknown signing key")
        return None

    def _reject(self, reason: str) -> None:
        self.last_rejection = reason
        if self._rejections:
            self._rejections.add(reason)

    def known_clients(self) -> Iterable[Client]:
        return (client for client, _ in reversed(self._verified.values()))

    def _verify(self, token: str) -> Client | Unresolved:
        try:
            header = jwt.get_unverified_header(token.encode("ascii"))
        except (jwt.PyJWTError, UnicodeError, RecursionError):
            raise _Rejected("malformed") from None
        wanted = header.get("kid")
        named = [key for key in self._keys if not key.id or not wanted or key.id == wanted]
        keys = [key for key in named if header.get("alg") in key.algorithms]
        for key in keys:
            try:
                return self._remember(token, self._claims(token, key))
            except jwt.InvalidSignatureError:
                continue
            except jwt.MissingRequiredClaimError as error:
                raise _Rejected(f"no {error.claim} claim") from None
            except (jwt.PyJWTError, TypeError, OverflowError, RecursionError) as error:
                raise _Rejected(_REASONS.get(type(error), "malformed")) from None
        # Without ids, only another look at the key set can tell a forgery from a rotation.
        if self._settings.jwks_url and not (wanted and any(key.id for key in named)):
            return Unresolved.UNASKED
        raise _Rejected("wrong signature" if keys else "wrong algorithm")

    def _claims(self, token: str, key: _Key) -> dict[str, Any]:
        audience = self._settings.audience
        return jwt.decode(
            token,
            key.value,
            key.algorithms,
            issuer=self._settings.issuer,
            audience=audience,
            leeway=_CLOCK_SKEW,
            options={"verify_aud": audience not in (None, [ANY_AUDIENCE]), "verify_sub": False},
        )

    def _remember(self, token: str, claims: dict[str, Any]) -> Client:
        client_claim, tier_claim = self._settings.client_claim, self._settings.tier_claim
        expires = float(claims.get("exp", "inf"))
        if expires <= self._clock():
            raise _Rejected("expired")
        name = as_name(find_claim(claims, client_claim))
        if not name:
            raise _Rejected(f"no name in the {client_claim} claim")
        tier = tier_from(tier_claim and find_claim(claims, tier_claim), self._tiers)
        client = Client(name, tier, ACCOUNT_DAY)
        client.set_key_id(as_name(claims.get("sub")) or "")  # so a refreshed token gains nothing
        client.claims = pick_claims(claims, self._claim_names)
        self._verified.put(cache_key(token), (client, expires))
        self._note_client(client, max(0, int(claims["iat"])) if "iat" in claims else None)
        return client

    def start(self) -> None:
        self._rejections = self._rejections or SummedLog("token_rejected", "reason")
        if self._settings.jwks_url and not self._fetcher:
            self._fetcher = asyncio.create_task(self._fetch_forever(self._settings.jwks_url))

    async def close(self) -> None:
        if self._fetcher:
            self._fetcher.cancel()
        self.down = True
        self._fetched.set()
        await super().close()

    async def _fetch_forever(self, url: str) -> None:
        loop = asyncio.get_running_loop()
        while True:
            self._wanted.clear()
            gap = _FETCH_GAP
            try:
                self._adopt(_read_key_set(*await self._call("GET", url)))
            except ServiceError as error:
                self._note(error)
                gap = max(gap, min(error.wait, _REFRESH_EVERY))
            else:
                self._note(None)
            fetched, self._fetched = self._fetched, asyncio.Event()
            fetched.set()
            await asyncio.sleep(gap)
            if not self.down:
                timer = loop.call_later(_REFRESH_EVERY, self._wanted.set)
                await self._wanted.wait()
                timer.cancel()

    def _adopt(self, keys: list[_Key]) -> None:
        if any(key not in keys for key in self._keys):
            self._verified.clear()  # a withdrawn key takes its tokens with it
        self._keys = keys


def _read_key_set(status: int, body: bytes) -> list[_Key]:
    if status != 200:
        raise ServiceError(f"it answered {status}")
    try:
        entries = list(json.loads(body)["keys"])
    except (ValueError, TypeError, KeyError, RecursionError):
        raise ServiceError("its answer is not a key set") from None
    keys = []
    for entry in entries:
        with contextlib.suppress(Exception):  # PyJWT has many for a key that it cannot use
            if (key := _read_key(entry)).algorithms and entry.get("use") != "enc":
                keys.append(key)
    if not keys:
        raise ServiceError("its key set has no key for signatures")
    return keys


def _read_key(entry: dict[str, Any]) -> _Key:
    """A key with `alg` verifies that algorithm alone (RFC 8725, section 3.1)."""
    value = jwt.PyJWK(entry, "EdDSA" if entry["kty"] == "OKP" else None).key
    algorithms = _algorithms(value)
    if marked := entry.get("alg"):
        meant = _EDWARDS if marked in _EDWARDS else (marked,)
        algorithms = [name for name in algorithms if name in meant]
    return _Key(entry.get("kid"), value, algorithms)
