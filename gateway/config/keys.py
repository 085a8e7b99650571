"""The shape of [keys]: where a request's key is found, and who vouches for it."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Literal, NamedTuple

from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives.serialization import load_pem_public_key
from pydantic import Field, PlainValidator, ValidationInfo

from gateway.config import sources, values
from gateway.config.endpoints import WebUrl
from gateway.config.section import Conflict, Section
from gateway.config.sources import BEARER, Source
from gateway.config.values import Many

ANY_AUDIENCE = "*"

# RFC 7518 section 3.2: an HMAC key is at least as long as the hash.
_SHORTEST_SECRET = 32


class PublicKey(NamedTuple):
    pem: str
    file: Path | None


def _public_key(value: object, info: ValidationInfo) -> PublicKey:
    """From PEM text, or from the name of a file of it."""
    text = values.as_text(value, "key.pem")
    file = None if "-----BEGIN" in text else values.as_file(text, info)
    try:
        pem = file.read_text("utf-8-sig") if file else text
        load_pem_public_key(pem.encode())
    except OSError as error:
        raise ValueError(f"cannot read that file: {error.strerror}") from None
    except (ValueError, UnsupportedAlgorithm):
        raise ValueError("give a PEM public key, or the name of a file with one") from None
    return PublicKey(pem, file)


class Jwt(Section):
    jwks_url: WebUrl | None = None
    secret: str | None = Field(default=None, repr=False)
    public_key: Annotated[PublicKey, PlainValidator(_public_key)] | None = None
    issuer: str | None = None
    audience: Many[str] | None = None
    client_claim: str = "sub"
    tier_claim: str | None = None

    def conflicts(self) -> Iterator[Conflict]:
        if len(self.given("jwks_url", "secret", "public_key")) != 1:
            yield (), "give exactly one of jwks_url, secret and public_key"
        if self.jwks_url and not self.audience:
            yield (
                ("audience",),
                "this is required with jwks_url, or a token that the provider issued for another"
                ' application would pass; give your tokens\' "aud", or "*" if they have none',
            )
        if self.audience and not all(map(str.strip, self.audience)):
            yield ("audience",), 'it is empty; give your tokens\' "aud", or "*" if they have none'
        elif self.audience and ANY_AUDIENCE in self.audience and len(self.audience) > 1:
            yield ("audience",), '"*" accepts every audience, so list nothing beside it'
        for name in self.given("issuer", "client_claim", "tier_claim"):
            if (
                not (text := getattr(self, name)) and name != "tier_claim"
            ):  # an empty one means none
                yield (name,), "it is empty; fill it in, or leave the key out"
            elif text != text.strip():
                yield (name,), "it begins or ends with a space, and so would never match"
        if self.secret is not None and "-----BEGIN" in self.secret:
            yield ("secret",), "this is a PEM key; a public one goes in public_key"
        elif self.secret is not None and len(self.secret.encode()) < _SHORTEST_SECRET:
            yield ("secret",), f"use at least {_SHORTEST_SECRET} bytes, or it can be guessed"


class Keys(Section):
    places: Many[sources.KeyPlace] = Field(
        default=[Source("header", "x-api-key"), BEARER], alias="from"
    )
    unlisted: Literal["anonymous", "accept"] = "anonymous"
    file: values.ReadableFile | None = None
    lookup: WebUrl | None = None
    jwt: Jwt | None = None

    def conflicts(self) -> Iterator[Conflict]:
        if self.unlisted == "accept" and len(set(self.places)) > 1:
            yield (
                ("from",),
                'with unlisted = "accept" name one place, such as from = "header:X-API-Key",'
                " or a made-up second key would get a fresh allowance",
            )
        if self.unlisted == "accept" and self.lookup:
            yield ("unlisted",), "lookup already decides about unlisted keys; remove one of the two"
