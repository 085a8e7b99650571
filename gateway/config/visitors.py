"""The shape of [visitors]."""

from typing import Annotated, TypeVar

from pydantic import AfterValidator, Field, ValidationInfo

from gateway.config import values
from gateway.config.section import Section

Value = TypeVar("Value")

# Anyone who has one cookie can try secrets offline.
_SHORTEST_SECRET = 32
# With a shorter one, the cookie could be gone before the waiting page has loaded again.
_SHORTEST_LIFETIME = 5


def _secret(text: str) -> str:
    if len(text := text.strip()) < _SHORTEST_SECRET:
        raise ValueError(
            f"write {_SHORTEST_SECRET} or more random characters; `openssl rand -hex 32` makes them"
        )
    return text


def _lifetime(seconds: float) -> float:
    if seconds < _SHORTEST_LIFETIME:
        raise ValueError(f'give {_SHORTEST_LIFETIME} s or more, such as "30d"')
    return seconds


def needs_visitors(value: Value, info: ValidationInfo) -> Value:
    if not values.surroundings(info).has_visitors:
        raise ValueError("it depends on the visitors' cookie, so add [visitors] with a secret")
    return value


class Visitors(Section):
    secret: values.Many[Annotated[str, AfterValidator(_secret)]] = Field(repr=False)
    lifetime: Annotated[values.Delay, AfterValidator(_lifetime)] = 30 * 86_400
