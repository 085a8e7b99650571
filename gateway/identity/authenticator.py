"""Finds a request's keys, and the client that they name."""

from collections.abc import Callable, Iterator, Sequence

from multidict import istr

from gateway.addresses import Address
from gateway.config.advice import named_tiers
from gateway.config.digests import digest
from gateway.config.limits import DEFAULT_TIER
from gateway.config.loading import Config
from gateway.config.sources import Source
from gateway.http.errors import ErrorReply
from gateway.http.escapes import unquoted
from gateway.http.request import RequestInfo
from gateway.identity.caller import Caller, Client
from gateway.identity.lookup import KeyLookup
from gateway.identity.provider import LONGEST_CACHE_KEY, IdentityProvider, Note, Unresolved, key_id
from gateway.identity.tokens import TokenVerifier, looks_like_token
from gateway.identity.visitors import VisitorCookies
from policies.cache import BoundedCache
from policies.changes.copy import Changes
from policies.changes.model import PLAN_DAY, PLAN_TIER
from policies.periods import ACCOUNT_DAY

_REPEATED = ErrorReply(400, "bad_request", "send the key once")
_CONFLICTING = ErrorReply(400, "bad_request", "the request's keys name different clients")

# The header that a request must have for a key to be there, and what finds the keys in its lines.
_Place = tuple[istr | None, Callable[[RequestInfo, list[str]], Sequence[str]] | None]


def _place(source: Source) -> _Place:
    def bearer(request: RequestInfo, lines: list[str]) -> Sequence[str]:
        return [line[7:].strip() if line[:7].lower() == "bearer " else "" for line in lines]

    def in_query(request: RequestInfo, lines: list[str]) -> Sequence[str]:
        # Each different pair once, and only those whose name is long enough to be ours.
        pairs = (pair.partition("=") for pair in set(request.query.replace("+", " ").split("&")))
        name = source.name
        return list(
            {unquoted(v) for k, _, v in pairs if len(k) >= len(name) and unquoted(k) == name}
        )

    def in_cookie(request: RequestInfo, lines: list[str]) -> Sequence[str]:
        pairs = (cookie.partition("=") for cookie in ";".join(lines).split(";"))
        return list({v.strip().strip('"') for key, _, v in pairs if key.strip() == source.name})

    places: dict[str, _Place] = {
        "header": (istr(source.name), None),
        "bearer": (istr("Authorization"), bearer),
        "query": (None, in_query),
        "cookie": (istr("Cookie"), in_cookie),
    }
    return places[source.kind]


def _with_plan(planned: tuple[Client, str, int]) -> Client:
    client, tier, billing_day = planned
    return Client(client.name, tier, billing_day, client.terms.verified, client.terms.own_numbers)


class Authenticator:
    def __init__(
        self,
        config: Config,
        changes: Changes,
        note: Note,
        previous: "Authenticator | None" = None,
    ) -> None:
        """What `previous` has learnt is kept, where the settings that it came from are."""
        keys = self._keys = config.settings.keys
        self._config = config
        self._changes = changes
        self._changed = changes.by_client
        self._listed = config.by_key or None
        self._places = [_place(place) for place in dict.fromkeys(keys.places)]
        self._by_key = BoundedCache(16_384, self._without_asking, LONGEST_CACHE_KEY)
        self._clients = BoundedCache(16_384, self._with_listing)
        visitors = config.settings.visitors
        self.visitors = VisitorCookies(visitors) if visitors else None
        self._planned = BoundedCache(16_384, _with_plan)
        self.tokens: TokenVerifier | None = None
        self.lookup: KeyLookup | None = None
        if keys.jwt:
            same = previous and previous._keys.jwt == keys.jwt
            self.tokens = (
                previous.tokens if previous and same else TokenVerifier(keys.jwt, note=note)
            )
        if keys.lookup:
            same = previous and previous._keys.lookup == keys.lookup
            self.lookup = (
                previous.lookup if previous and same else KeyLookup(keys.lookup, note=note)
            )
        if self.tokens:
            self.tokens.set_tiers(config.tiers | named_tiers(config))
        claims = frozenset(each.name for each in config.settings.sources if each.kind == "claim")
        for provider in self.providers:
            provider.keep_claims(claims)

    @property
    def providers(self) -> list[IdentityProvider]:
        return [provider for provider in (self.tokens, self.lookup) if provider]

    def identify(self, request: RequestInfo, address: Address, client: Client | None) -> Caller:
        caller = Caller(request, address, client)
        if self.visitors:
            caller.visitor = self.visitors.read(request)
        for header, find in self._places:
            lines = request.headers.getall(header, None) if header else []
            if lines is None:
                continue
            keys = find(request, lines) if find else lines
            if len(keys) > 1:
                caller.client, caller.error, caller.unresolved = None, _REPEATED, ()
                break
            answer = self._by_key[keys[0]] if keys else None
            if answer.__class__ is Client and not (
                caller.client or answer.subject in self._changed
            ):
                caller.client = caller.credential = answer
            elif answer:
                self._accept(caller, keys[0], answer)
        return caller

    def resolved(self, asked: Caller, answers: list[Client | Unresolved | None]) -> Caller:
        """With an answer about each of its unresolved keys."""
        caller = asked.with_body(asked.body)
        for key, answer in zip(asked.unresolved, answers, strict=True):
            self._accept(caller, key, answer)
        caller.unresolved = ()
        return caller

    def keys(self, request: RequestInfo) -> Iterator[str]:
        """All that it carries, valid or not."""
        for header, find in self._places:
            lines = request.headers.getall(header, []) if header else []
            yield from filter(None, find(request, lines) if find else lines)

    def _accept(
        self, caller: Caller, key: str, answer: Client | IdentityProvider | Unresolved | None
    ) -> None:
        if isinstance(answer, IdentityProvider):
            answer = answer.recall(key)
        if answer is Unresolved.UNASKED:
            caller.unresolved += (key,)
        elif answer is Unresolved.UNANSWERED:
            caller.key_unchecked = True
        elif answer and not caller.error:
            if caller.client and caller.client.name != answer.name:
                caller.client, caller.error = None, _CONFLICTING
            else:
                caller.client = self.client(
                    answer.name, answer.tier, answer.terms.verified, answer.billing_day
                )
                # Adding a second key must not hide the first one's claims.
                if not (caller.credential and caller.credential.claims):
                    caller.credential = answer
        elif not answer and self.tokens and looks_like_token(key):
            caller.token_rejected = True

    def client(
        self,
        name: str,
        tier: str = DEFAULT_TIER,
        verified: bool = True,
        billing_day: int = ACCOUNT_DAY,
        at: int = 0,
    ) -> Client:
        """Its stored plan wins over its listing, and that over what is given here.

        With `at`, the plan is the one that was stored then.
        """
        client = self._clients[name, tier, billing_day, verified]
        if not (at or client.subject in self._changed):
            return client
        tier, billing_day, now = client.tier, client.billing_day, self._changes.now()
        for change in (
            self._changes.in_force(client.subject, at) if at else self._changed[client.subject]
        ):
            if change.limit == PLAN_TIER and (at or change.end > now):
                tier = change.number
            elif change.limit == PLAN_DAY:
                billing_day = change.amount
        if tier == client.tier and billing_day == client.billing_day:
            return client
        return self._planned[client, tier, billing_day]

    def _with_listing(self, claimed: tuple[str, str, int, bool]) -> Client:
        name, tier, billing_day, verified = claimed
        if not (self.lookup and verified):  # so nothing gives the account a day of its own
            billing_day = billing_day or 1
        if not (listing := self._config.listed(name)):
            return Client(name, tier, billing_day, verified)
        _, listed_tier, listed_day, own_numbers = listing
        return Client(name, listed_tier or tier, listed_day or billing_day, True, own_numbers)

    def provider_for(self, key: str) -> IdentityProvider:
        provider = self._by_key[key]
        assert isinstance(provider, IdentityProvider)
        return provider

    def _without_asking(self, key: str) -> Client | IdentityProvider | None:
        """The key's client, or else the provider to ask about it."""
        if not key:
            return None
        hashed = digest(key)
        if self._listed and (listing := self._listed.get(hashed)):
            client = self._with_listing((listing[0], DEFAULT_TIER, ACCOUNT_DAY, True))
        elif self.tokens and looks_like_token(key):
            return self.tokens
        elif self._keys.unlisted == "accept":
            client = self._with_listing((f"key-{key_id(hashed)}", DEFAULT_TIER, 1, False))
        else:
            return self.lookup
        client.set_key_id(key_id(hashed))
        return client
