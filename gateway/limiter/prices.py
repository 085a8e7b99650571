"""What a call to an LLM costs a limit: in tokens, or in dollars at its models' prices."""

import re
from collections.abc import Mapping

from gateway.config.prices import Price
from gateway.http.errors import ErrorReply, HttpError
from gateway.identity.caller import Caller
from gateway.metering.call import read_call
from gateway.metering.meter import Meter
from gateway.metering.shapes import COUNTING_PATH
from gateway.metering.tokens import Part, Tokens, Usage, all_input, all_output, total
from gateway.rules.metered import MeteredLimit, MeteredLimits
from gateway.rules.model import model_of
from gateway.rules.paths import glob
from gateway.rules.readings import is_plain, normalise, readings
from policies.cache import BoundedCache

# A rate recovers by itself, so it need not hold room for the longest answer that a call allows.
RATE_OUTPUT = 4096

NO_MODEL = ErrorReply(
    403, "forbidden", "this call names no model, so its cost cannot be metered; name one"
)
# Matching takes time in proportion to a name's length, and no real one is near this.
_LONGEST_MODEL = 1024
_LONGEST_SHOWN = 128
_REMEMBERED_CALLS = 16_384


class PriceList:
    def __init__(self, prices: Mapping[str, Price]) -> None:
        self._patterns = [(re.compile(glob(name.lower())), each) for name, each in prices.items()]
        self.by_model = BoundedCache(1024, self._first_match)

    def _first_match(self, model: str) -> Price | None:
        if len(model) > _LONGEST_MODEL:
            return None
        for name, price in self._patterns:
            if name.fullmatch(model.lower()):
                return price
        return None


class CacheUse:
    """How much of each client's last prompt to each model was read from the provider's cache."""

    def __init__(self) -> None:
        self._last = BoundedCache[tuple[str, str], tuple[int, int]](_REMEMBERED_CALLS)

    def note(self, subject: str, model: str, tokens: Tokens) -> None:
        if given := all_input(tokens):
            self._last.put((subject, model), (tokens.cached_input, given))

    def expected(self, subject: str, model: str, prompt: int) -> Tokens:
        """With the last call's share cached, but never more tokens than that call sent."""
        cached, given = self._last.get((subject, model), (0, 1))
        cached = min(prompt * cached // given, given)
        return Tokens(prompt - cached, 0, cached)


class PricedCall:
    def __init__(
        self, caller: Caller, prices: PriceList, cache_use: CacheUse, limits: MeteredLimits
    ) -> None:
        """Raises HttpError for a call that cannot be metered, unless all limits are shadows."""
        path, body, model = normalise(caller.request.path), caller.body, ""
        try:
            model = model_of(caller)
            document = body.json if body and not body.is_multipart else None
            call = read_call(path, document, len(body.data) if body else 0)
        except HttpError:
            if limits.strict:
                raise
            call = read_call(path, None, 0)
        self.call = call
        self.model = model[:_LONGEST_SHOWN]
        self.usage: Usage | None = None  # once it is settled, if its response was followed
        self._subject = caller.subject
        self._prices = prices
        self._cache_use = cache_use
        self._price = prices.by_model[model]
        self._possible_prices = [self._price, *[prices.by_model[m] for m in call.fallbacks]]
        self._only_counts = _counts_tokens(caller.request.path)
        # A request from a log has no body, and so names no model.
        if limits.needs_price and body and body.data and not self._only_counts:
            for name, price in zip([model, *call.fallbacks], self._possible_prices, strict=True):
                if not price:
                    raise HttpError(_no_price(name) if name else NO_MODEL)

    def is_free(self, limit: MeteredLimit) -> bool:
        if self._only_counts:
            return True
        return limit.in_dollars and all(each and each.is_free for each in self._possible_prices)

    def to_reserve(self, limit: MeteredLimit) -> int:
        if limit.rule.calendar:
            tokens = Tokens(self.call.prompt, self.call.output)
        else:
            # The last call may be unknown, as after a restart, or have begun another conversation.
            cached = max(self._prompt().cached_input, self.call.resent)
            tokens = Tokens(self.call.prompt - cached, min(self.call.output, RATE_OUTPUT), cached)
        if not limit.in_dollars:
            return _counted(tokens, limit.tokens)
        return max([price.of(*tokens) if price else 0 for price in self._possible_prices])

    def prompt_cost(self, limit: MeteredLimit) -> int:
        """What the call costs if the gateway is killed before its response ends."""
        if not limit.in_dollars:
            return _counted(self._prompt(), limit.tokens)
        return self._price.of(*self._prompt()) if self._price else 0

    def _prompt(self) -> Tokens:
        return self._cache_use.expected(self._subject, self.model, self.call.prompt)

    def settle(self, status: int, meter: Meter) -> None:
        """A provider bills a call that it was still working on, so that one is estimated too.

        The gateway's own 502 is for a provider that hung up, often before the call reached it.
        """
        refused = not 200 <= status < 300 if meter.begun else status == 502
        if refused or (self._only_counts and not meter.has_usage):
            self.usage = Usage([], [])
            return
        call = self.call
        self.usage = usage = meter.usage(
            self._prompt(), call.output if call.states_output else None
        )
        if meter.has_usage:
            self._cache_use.note(self._subject, self.model, total(usage))

    def cost(self, usage: Usage, limit: MeteredLimit) -> tuple[int, tuple[str, ...]]:
        """Its units, and the names of the parts that may have cost more than they are charged."""
        if not limit.in_dollars:
            return _counted(total(usage), limit.tokens), ()
        units, unpriced = 0, list(usage.unpriced)
        for part in usage.parts:
            price = self._prices.by_model[part.model] if part.model else None
            if not price and not (self._price and self._is_own(part.model)):
                unpriced.append(f"model={part.model or self.model}")
            if price := price or self._price:
                units += price.of(*part.tokens, searches=part.searches)
                unpriced += _lacking(price, part)
        return units, tuple([name[:_LONGEST_SHOWN] for name in unpriced])

    def _is_own(self, model: str) -> bool:
        """A response often names the dated version of the model that was asked for."""
        return not model or model.lower().startswith(self.model.removesuffix("-latest"))


def _no_price(model: str) -> ErrorReply:
    shown = model[:_LONGEST_SHOWN]
    message = f"model {shown!a} has no price here, so its cost cannot be metered; use another"
    return ErrorReply(403, "forbidden", message, model=shown)


def _counts_tokens(path: str) -> bool:
    """In every reading, or a call could pass for a count."""
    spellings = (path.lower(),) if is_plain(path) else readings(path)
    return spellings is not None and all(map(COUNTING_PATH.search, spellings))


def _counted(tokens: Tokens, which: str) -> int:
    if which == "output":
        return all_output(tokens)
    counted = all_input(tokens) if which == "input" else sum(tokens)
    return counted if which == "all" else counted - tokens.cached_input


def _lacking(price: Price, part: Part) -> list[str]:
    needs = (
        ("audio_input", part.tokens.audio_input, price.audio_input),
        ("audio_output", part.tokens.audio_output, price.audio_output),
        ("web_search", part.searches, price.web_search),
    )
    return [name for name, count, each in needs if count and each is None]
