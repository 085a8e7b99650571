"""The shape of [prices.*]: dollars for a million tokens."""

from decimal import Decimal
from typing import Annotated

from pydantic import BeforeValidator, WithJsonSchema

from gateway.config.section import Section
from policies.rates import parse_dollars


def _millionths(value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, int | float | str):
        raise ValueError("write the dollars for a million tokens, such as 2.5")
    # A float's shortest spelling is the one in the file, so nothing is rounded.
    text = value.strip() if isinstance(value, str) else f"{Decimal(repr(value)):f}"
    try:
        return int(parse_dollars("$" + text.removeprefix("$")))
    except ValueError:
        raise ValueError("write from 0 to 1000000 dollars, with up to six decimals") from None


_Millionths = Annotated[
    int,
    BeforeValidator(_millionths),
    WithJsonSchema({"type": ["number", "string"], "minimum": 0}),
]


class Price(Section):
    """In millionths of a dollar for a million tokens."""

    input: _Millionths
    cached_input: _Millionths | None = None
    cache_write: _Millionths | None = None
    output: _Millionths

    def of(self, input: int, output: int, cached_input: int = 0, cache_write: int = 0) -> int:
        """What these tokens cost, rounded up to a millionth of a dollar."""
        total = (
            input * self.input
            + output * self.output
            + cached_input * (self.input if self.cached_input is None else self.cached_input)
            + cache_write * (self.input if self.cache_write is None else self.cache_write)
        )
        return -(-total // 1_000_000)
