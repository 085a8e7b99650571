"""The shape of [prices.*]: dollars for a million tokens."""

from collections.abc import Iterable, Iterator
from decimal import Decimal
from fnmatch import fnmatchcase
from functools import cached_property
from typing import Annotated

from pydantic import BeforeValidator, WithJsonSchema

from gateway.config.section import Section
from gateway.config.values import Count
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


class Above(Section):
    """The prices of a call with more input than `tokens`."""

    tokens: Count
    input: _Millionths
    output: _Millionths


class Price(Section):
    """In millionths of a dollar, for a million tokens or a thousand searches."""

    input: _Millionths
    cached_input: _Millionths | None = None
    cache_write: _Millionths | None = None
    cache_write_1h: _Millionths | None = None
    output: _Millionths
    audio_input: _Millionths | None = None
    audio_output: _Millionths | None = None
    web_search: _Millionths | None = None
    above: Above | None = None

    @cached_property
    def is_free(self) -> bool:
        prices = [each for _, each in self if isinstance(each, int)]
        return not (any(prices) or (self.above and (self.above.input or self.above.output)))

    def of(
        self,
        input: int,
        output: int,
        cached_input: int = 0,
        cache_write: int = 0,
        cache_write_1h: int = 0,
        audio_input: int = 0,
        audio_output: int = 0,
        searches: int = 0,
    ) -> int:
        """What these cost, rounded up to a millionth of a dollar."""
        given = input + cached_input + cache_write + cache_write_1h + audio_input
        text = self.above if self.above and given > self.above.tokens else self
        cache = (
            cached_input * _or(self.cached_input, self.input)
            + cache_write * _or(self.cache_write, self.input)
            + cache_write_1h * _or(self.cache_write_1h, 2 * self.input)
        )
        total = (
            input * text.input
            + output * text.output
            + (-(-cache * text.input // self.input) if self.input else cache)
            + audio_input * _or(self.audio_input, text.input)
            + audio_output * _or(self.audio_output, text.output)
            + searches * 1000 * _or(self.web_search, 0)
        )
        return -(-total // 1_000_000)


def _or(price: int | None, default: int) -> int:
    return default if price is None else price


def shadowed(patterns: Iterable[str]) -> Iterator[str]:
    """A warning for each pattern that an earlier one leaves no model for."""
    earlier: list[str] = []
    for pattern in patterns:
        # Only a star matches a star, so what matches the pattern's own text matches all it does.
        if first := next((each for each in earlier if _matches(each, pattern)), None):
            yield f'prices."{pattern}" is never used: "{first}" matches first; put it above that'
        earlier.append(pattern)


def _matches(pattern: str, text: str) -> bool:
    return fnmatchcase(text.lower(), pattern.lower().replace("[", "[[]").replace("?", "[?]"))
