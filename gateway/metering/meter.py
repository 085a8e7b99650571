"""Reads a request's true cost from its response, as the bytes go by."""

from collections.abc import Iterable
from decimal import Decimal
from typing import Protocol

from gateway.config.sources import Source
from gateway.metering.bodies import Body, JsonBody, body_format
from gateway.metering.figures import PointerReader, as_figure
from gateway.metering.readers import ErrorReader, UsageReader
from gateway.metering.text import TextCounter
from gateway.metering.tokens import Part, Tokens, Usage, all_input, total

# Bytes are gathered until there are this many, so that most responses are looked at only once.
# A batch is read in one go, so a larger one of the densest JSON would hold the loop.
BATCH = 16 * 1024
_CHUNK_OVERHEAD = 48  # the memory that one chunk takes, besides its bytes
_TAIL = 2048  # of the batch before the last, in which a final error may have begun

# What a cancelled call is taken to have written each second at least, as reasoning can be hidden.
CANCELLED_PACE = 50


class Head(Protocol):
    def get(self, name: str) -> str | None: ...


class Meter:
    """Follows one response, for each `cost_from` that its request met."""

    def __init__(self, sources: Iterable[Source], watches_tools: bool = False) -> None:
        """`watches_tools` is for a call that may use tools which the provider runs."""
        self._watches_tools = watches_tools
        self.begun = False
        self.is_stream = False  # of events or lines
        self.format: type[Body] = JsonBody
        self._whole = False  # whether the response came to its end
        self._failed = False  # whether it ended with an error in its body
        self._cancelled_after = 0.0
        self._figures: dict[Source, Decimal | None] = dict.fromkeys(sources)
        self._pointers: dict[Source, PointerReader] = {}
        self._usage = UsageReader()
        self._text: TextCounter | None = None
        self._bodies: list[Body] = []
        self._batch: list[bytes] = []
        self._batch_size = 0
        self._tail = b""

    def begin(self, head: Head) -> None:
        self.format = body = body_format(head.get("Content-Type") or "")
        self.begun, self.is_stream = True, body is not JsonBody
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
                self._catch_up()

    def knows_input(self) -> bool:
        """Whether the response has said by now how long the prompt was."""
        self._catch_up()
        return self._usage.has_report

    def end(self, whole: bool, cancelled_after: float = 0.0) -> None:
        """Call it once, before asking for the results. The seconds count from the head."""
        self._whole, self._cancelled_after = whole, cancelled_after
        batch = self._read_batch(last=True)
        if self._text and not self._usage.is_last:
            if b'"error"' in (ending := self._tail + batch) and (
                self.is_stream or not self._usage.has_report
            ):
                errors = ErrorReader()
                self.format(errors).feed(ending[-BATCH - _TAIL :], True)
                self._failed = errors.found
            if not self.tokens_are_final:
                self._text.feed(batch)
        for source, reader in self._pointers.items():
            self._figures[source] = reader.figure

    def _catch_up(self) -> None:
        if not self._batch_size:
            return
        batch = self._read_batch(last=False)
        if self._text and batch:
            self._text.feed(batch)
            self._tail = (self._tail + batch[-_TAIL:])[-_TAIL:]

    def _read_batch(self, last: bool) -> bytes:
        batch = b"".join(self._batch)
        self._batch, self._batch_size = [], 0
        for body in self._bodies:
            body.feed(batch, last)
        if self._watches_tools:
            self._usage.note_tools(batch)
        return batch

    def figure(self, source: Source) -> Decimal | None:
        return self._figures.get(source)

    @property
    def has_usage(self) -> bool:
        return self._usage.has_report

    @property
    def tokens_are_final(self) -> bool:
        usage = self._usage
        return usage.is_last or (self._whole and usage.is_complete and not self._failed)

    def usage(self, prompt: Tokens, max_output: int | None = None) -> Usage:
        """As reported. If that is not final, an estimate from `prompt` and the text that passed."""
        reported = self._usage.usage()
        if self.tokens_are_final:
            return reported
        written = self._text.tokens if self._text else 0
        if self._failed and not (written or self.has_usage):
            return Usage([], [])
        unseen = int(self._cancelled_after * CANCELLED_PACE)
        written = max(written, unseen if max_output is None else min(unseen, max_output))
        first = reported.parts[0]
        tokens = first.tokens if all_input(total(reported)) else prompt
        tokens = tokens._replace(output=max(first.tokens.output, written))
        parts = [Part(first.model, tokens, first.searches), *reported.parts[1:]]
        return Usage(parts, reported.unpriced, True, self._failed or not self._whole)
