"""Sizes text that no provider has counted."""

import re
from collections import deque

BYTES_PER_TOKEN = 4
# This much of a response waits uncounted. Most end within it, with their usage, and never need it.
MAX_UNCOUNTED = 96 * 1024

_START = 256  # enough of a response to tell its kind
_EMBEDDINGS = re.compile(rb'"embeddings?"\s*:')
_STRING = rb'((?:[^"\\]++|\\.?)*+)'
_DELTAS = re.compile(rb'"delta": ?"' + _STRING)
_TEXTS = re.compile(
    rb'"(?:content|text|response|thinking|reasoning|reasoning_content|arguments|partial_json)": ?"'
    + _STRING
)


def tokens_in(text_bytes: int) -> int:
    return -(-text_bytes // BYTES_PER_TOKEN)


class TextCounter:
    """Roughly how much the model has written, for a response that never says."""

    def __init__(self) -> None:
        self._pattern: re.Pattern[bytes] | None = None
        self._bytes = 0
        self._is_embeddings = False
        self._reopening = b""  # takes up a text that the last batch ended within
        self._uncounted: deque[bytes] = deque()
        self._uncounted_size = 0

    def feed(self, batch: bytes) -> None:
        self._uncounted.append(batch)
        self._uncounted_size += len(batch)
        self._count_down_to(MAX_UNCOUNTED)

    def _count_down_to(self, size: int) -> None:
        while self._uncounted_size > size:
            batch = self._uncounted.popleft()
            self._uncounted_size -= len(batch)
            self._count(batch)

    def _count(self, batch: bytes) -> None:
        if self._pattern is None:
            # The Responses API streams its text in deltas, and then several times whole.
            self._pattern = _DELTAS if b'"response.created"' in batch[:_START] else _TEXTS
            self._is_embeddings = bool(_EMBEDDINGS.search(batch, 0, _START))
        if self._is_embeddings:  # the largest of responses, and they have no text
            return
        texts, self._reopening = self._pattern.findall(self._reopening + batch), b""
        if texts and texts[-1] and texts[-1].endswith(batch[-len(texts[-1]) :]):
            backslashes = len(batch) - len(batch.rstrip(b"\\"))
            name = b"delta" if self._pattern is _DELTAS else b"text"
            self._reopening = b'"%b":"' % name + b"\\" * (backslashes % 2)
        text = b"".join(texts)
        # An escape stands for one byte, or as \uXXXX for about three.
        self._bytes += len(text) - text.count(b"\\") - 2 * text.count(b"\\u")

    @property
    def tokens(self) -> int:
        self._count_down_to(0)
        return tokens_in(self._bytes)
