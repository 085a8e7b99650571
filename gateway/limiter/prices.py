"""What a call to an LLM costs a limit: in tokens, or in dollars at its model's price."""

import re
from collections.abc import Mapping

from gateway.config.prices import Price
from gateway.http.errors import ErrorReply, HttpError
from gateway.identity.caller import Caller
from gateway.metering.call import Call, read_call
from gateway.metering.tokens import Tokens
from gateway.rules.paths import glob
from gateway.rules.readings import normalise
from policies.cache import BoundedCache

NO_PRICE = ErrorReply(
    403, "forbidden", "this model has no price here, so its cost cannot be metered; use another"
)
# Matching takes time in proportion to a name's length, and no real one is near this.
_LONGEST_MODEL = 1024


class PriceList:
    def __init__(self, prices: Mapping[str, Price]) -> None:
        self._patterns = [(re.compile(glob(name.lower())), each) for name, each in prices.items()]
        self.by_model = BoundedCache(1024, self._first_match)

    def _first_match(self, model: str) -> Price | None:
        if len(model) > _LONGEST_MODEL:
            return None
        matches = (price for name, price in self._patterns if name.fullmatch(model.lower()))
        return next(matches, None)


class PricedCall:
    def __init__(self, caller: Caller, prices: PriceList, strict: bool, needs_price: bool) -> None:
        """Raises HttpError for a call that cannot be metered, if `strict`."""
        path, body = normalise(caller.request.path), caller.body
        try:
            self.call: Call = read_call(path, body and body.json, len(body.data) if body else 0)
        except HttpError:
            if strict:
                raise
            self.call = read_call(path, None, 0)
        self._price = prices.by_model[self.call.model]
        # A request from a log has no body, and so names no model.
        if needs_price and not self._price and body and body.data:
            raise HttpError(NO_PRICE)

    def cost(self, tokens: Tokens, in_dollars: bool) -> int | None:
        if not in_dollars:
            return sum(tokens)
        return self._price.of(*tokens) if self._price else None
