"""Reads a request's true cost from its response, as the bytes go by."""

from collections.abc import Iterable
from decimal import Decimal
from typing import Protocol

from gateway.config.values import Source
from gateway.metering.bodies import Body, body_format
from gateway.metering.figures import PointerReader, as_figure
from gateway.metering.tokens import TextCounter, Tokens, UsageReader

# Bytes are gathered until there are this many, so that most responses are looked at only once.
# A batch is read in one go, so a larger one of the densest JSON would hold the loop.
BATCH = 16 * 1024
_CHUNK_OVERHEAD = 48  # the memory that one chunk takes, besides its bytes


class Head(Protocol):
    def get(self, name: str) -> str | None: ...


class Meter:
    """Follows one response, for each `cost_from` that its request met."""

    def __init__(self, sources: Iterable[Source]) -> None:
        self.whole = False  # whether the response came to its end
        self._figures: dict[Source, Decimal | None] = dict.fromkeys(sources)
        self._pointers: dict[Source, PointerReader] = {}
        self._usage = UsageReader()
        self._text: TextCounter | None = None
        self._bodies: list[Body] = []
        self._batch: list[bytes] = []
        self._batch_size = 0

    def begin(self, head: Head) -> None:
        body = body_format(head.get("Content-Type") or "")
        for source in self._figures:
            if source.kind == "header":
                self._figures[source] = as_figure(head.get(source.name))
            elif source.kind == "json":
                self._pointers[source] = reader = PointerReader(source.name)
                self._bodies.append(body(reader))
            else:
                self._text = TextCounter()
                self._bodies.append(body(self._usage))

    def feed(self, chunk: bytes) -> None:
        if self._bodies:
            self._batch.append(chunk)
            self._batch_size += len(chunk) + _CHUNK_OVERHEAD
            if self._batch_size >= BATCH:
                batch = self._read_batch(last=False)
                if self._text:
                    self._text.feed(batch)

    def end(self, whole: bool) -> None:
        """Call it once, before asking for the results."""
        self.whole = whole
        batch = self._read_batch(last=True)
        if self._text and not self.tokens_are_final:
            self._text.feed(batch)
        for source, reader in self._pointers.items():
            self._figures[source] = reader.figure

    def _read_batch(self, last: bool) -> bytes:
        batch = b"".join(self._batch)
        self._batch, self._batch_size = [], 0
        for body in self._bodies:
            body.feed(batch, last)
        return batch

    def figure(self, source: Source) -> Decimal | None:
        return self._figures.get(source)

    @property
    def tokens_are_final(self) -> bool:
        return self.whole and self._usage.is_complete

    def tokens(self, prompt: int) -> Tokens:
        """As reported. If that is not final, an estimate from `prompt` and the text that passed."""
        reported = self._usage.tokens
        if self.tokens_are_final:
            return reported
        given = reported.input + reported.cached_input + reported.cache_write
        return reported._replace(
            input=reported.input if given else prompt,
            output=max(reported.output, self._text.tokens if self._text else 0),
        )
