"""The shape of [prices.*]: dollars for a million tokens."""

from gateway.config.section import Section


class Price(Section):
    input: float
    cached_input: float | None = None
    cache_write: float | None = None
    output: float
