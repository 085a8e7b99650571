"""Finds a request's keys, and the client that they name."""

from collections.abc import Callable, Mapping, Sequence
from urllib.parse import unquote_plus

from multidict import istr

from gateway.config.advice import named_tiers
from gateway.config.limits import DEFAULT_TIER
from gateway.config.loading import Config
from gateway.config.values import digest
from gateway.engine.directory import Directory, Doubt
from gateway.engine.lookup import KeyLookup
from gateway.engine.tokens import TokenVerifier, looks_like_token
from gateway.engine.visit import Client, Objection, Visit
from gateway.memo import Memo

_AUTHORIZATION = istr("Authorization")
_REPEATED = Objection(400, "bad_request", "send the key once")
_CONFLICTING = Objection(400, "bad_request", "the request's keys name different clients")

Finder = Callable[[Visit], Sequence[str]]


def _bearer(visit: Visit) -> Sequence[str]:
    lines = visit.headers.getall(_AUTHORIZATION, ())
    return lines and [line[7:].strip() if line[:7].lower() == "bearer " else "" for line in lines]


def _finder(place: str) -> Finder:
    kind, _, name = place.partition(":")
    header = istr(name)

    def in_query(visit: Visit) -> Sequence[str]:
        pairs = (pair.partition("=") for pair in visit.query.split("&"))
        return list({unquote_plus(value) for key, _, value in pairs if unquote_plus(key) == name})

    def in_cookie(visit: Visit) -> Sequence[str]:
        cookies = ";".join(visit.headers.getall("Cookie", ())).split(";")
        pairs = (cookie.partition("=") for cookie in cookies)
        return list({value.strip().strip('"') for key, _, value in pairs if key.strip() == name})

    finders: dict[str, Finder] = {
        "header": lambda visit: visit.headers.getall(header, ()),
        "bearer": _bearer,
        "query": in_query,
        "cookie": in_cookie,
    }
    return finders[kind]


class Keyring:
    def __init__(self, config: Config, previous: "Keyring | None" = None) -> None:
        """What `previous` has learnt is kept, where the settings that it came from are."""
        keys = self._keys = config.settings.keys
        self._config = config
        self._listed = config.by_key or None
        self._finders = [_finder(place) for place in dict.fromkeys(keys.places)]
        self._settled = Memo(self._without_asking, 16_384)
        self._clients = Memo(self._with_listing, 16_384)
        self.tokens: TokenVerifier | None = None
        self.lookup: KeyLookup | None = None
        if keys.jwt:
            same = previous and previous._keys.jwt == keys.jwt
            self.tokens = previous.tokens if previous and same else TokenVerifier(keys.jwt)
        if keys.lookup:
            same = previous and previous._keys.lookup == keys.lookup
            self.lookup = previous.lookup if previous and same else KeyLookup(keys.lookup)
        if self.tokens:
            self.tokens.set_tiers(config.tiers | named_tiers(config))
        self._billing_days: Mapping[str, int] = self.lookup.billing_days if self.lookup else {}

    @property
    def directories(self) -> list[Directory]:
        return [directory for directory in (self.tokens, self.lookup) if directory]

    def identify(self, visit: Visit) -> None:
        for find in self._finders:
            keys = find(visit)
            if not keys:
                continue
            if len(keys) > 1:
                visit.client, visit.objection, visit.unconfirmed = None, _REPEATED, ()
                return
            answer = self._settled[keys[0]]
            if answer.__class__ is Client and not visit.client and not self._billing_days:
                visit.client = answer
            elif answer:
                self.accept(visit, keys[0], answer)

    def accept(self, visit: Visit, key: str, answer: Client | Directory | Doubt | None) -> None:
        if isinstance(answer, Directory):
            answer = answer.recall(key)
        if answer is Doubt.UNASKED:
            visit.unconfirmed += (key,)
        elif answer is Doubt.UNANSWERED:
            visit.key_unchecked = True
        elif answer and not visit.objection:
            if visit.client and visit.client.name != answer.name:
                visit.client, visit.objection = None, _CONFLICTING
            else:
                visit.client = self.client(answer.name, answer.tier)

    def client(self, name: str, tier: str = DEFAULT_TIER) -> Client:
        """The client of this name, with the same billing day however it was identified.

        What its listing states wins over `tier`, and over the lookup service's billing day.
        """
        return self._clients[name, tier, self._billing_days.get(name, 1)]

    def _with_listing(self, claimed: tuple[str, str, int]) -> Client:
        name, tier, billing_day = claimed
        _, listed_tier, listed_day = self._config.listed(name) or (name, None, None)
        return Client(name, listed_tier or tier, listed_day or billing_day)

    def directory_for(self, key: str) -> Directory:
        directory = self._settled[key]
        assert isinstance(directory, Directory)
        return directory

    def _without_asking(self, key: str) -> Client | Directory | None:
        """The key's client, or else who would know."""
        if not key:
            return None
        hashed = digest(key)
        if self._listed and (listing := self._listed.get(hashed)):
            return self._with_listing((listing[0], DEFAULT_TIER, 1))
        if self.tokens and looks_like_token(key):
            return self.tokens
        if self._keys.unlisted == "accept":
            return self._with_listing((f"key-{hashed[:8].hex()}", DEFAULT_TIER, 1))
        return self.lookup
