"""How OpenAI, Anthropic, Gemini and Ollama report the tokens that a call used."""

import re
from collections.abc import Iterable
from typing import Any, NamedTuple

from gateway.metering.scanner import Path, value_at

BYTES_PER_TOKEN = 4

_PLACES: list[Path] = [("usage",), ("response", "usage"), ("message", "usage"), ("usageMetadata",)]
_OLLAMA_COUNTS = ("prompt_eval_count", "eval_count")
_OUTERMOST = frozenset([*(place[0] for place in _PLACES), *_OLLAMA_COUNTS])
_DETAILS = ("prompt_tokens_details", "input_tokens_details")
_NO_COUNTS = dict.fromkeys(
    (
        *("prompt_tokens", "completion_tokens", "input_tokens", "output_tokens", "total_tokens"),
        *("cached_tokens", "cache_write_tokens"),
        *("cache_read_input_tokens", "cache_creation_input_tokens"),
        *("promptTokenCount", "toolUsePromptTokenCount", "cachedContentTokenCount"),
        *("candidatesTokenCount", "thoughtsTokenCount", "totalTokenCount"),
        *_OLLAMA_COUNTS,
    ),
    0,
)

_START = 256  # enough of a response to tell its kind
_EMBEDDINGS = re.compile(rb'"embeddings?"\s*:')
_STRING = rb'((?:[^"\\]++|\\.?)*+)'
_DELTAS = re.compile(rb'"delta": ?"' + _STRING)
_TEXTS = re.compile(
    rb'"(?:content|text|response|thinking|reasoning|reasoning_content|arguments|partial_json)": ?"'
    + _STRING
)


class Tokens(NamedTuple):
    """No token is in two of these."""

    input: int = 0
    output: int = 0
    cached_input: int = 0
    cache_write: int = 0


def tokens_in(text_bytes: int) -> int:
    return -(-text_bytes // BYTES_PER_TOKEN)


def _counts(document: Any) -> dict[str, int]:
    """Only the places that the provider fills are read, never one where the model can write."""
    if not isinstance(document, dict) or _OUTERMOST.isdisjoint(document):
        return {}
    fields = {name: document.get(name) for name in _OLLAMA_COUNTS}
    for place in _PLACES:
        if isinstance(usage := value_at(document, place), dict):
            fields |= usage
    for name in _DETAILS:
        if isinstance(details := fields.get(name), dict):
            fields = details | fields
    counts, steps = _numbers(fields), fields.get("iterations")
    # Anthropic bills for compacting a long context, and leaves that out of the other counts.
    for step in steps if isinstance(steps, list) else ():
        if isinstance(step, dict) and step.get("type") == "compaction":
            counts |= {name: counts.get(name, 0) + more for name, more in _numbers(step).items()}
    return counts


def _numbers(fields: dict[str, Any]) -> dict[str, int]:
    return {
        name: int(count)
        for name, count in fields.items()
        if name in _NO_COUNTS and type(count) in (int, float) and 0 <= count < 2**63
    }


def _tokens(count: dict[str, int]) -> Tokens:
    """Servers that imitate several providers give one count under several names."""
    read, written = count["cache_read_input_tokens"], count["cache_creation_input_tokens"]
    given = max(
        count["prompt_tokens"],
        count["input_tokens"] + read + written,  # Anthropic's leaves the cache out
        count["promptTokenCount"] + count["toolUsePromptTokenCount"],
        count["prompt_eval_count"],
    )
    made = max(
        count["completion_tokens"],
        count["output_tokens"],
        count["candidatesTokenCount"] + count["thoughtsTokenCount"],
        count["eval_count"],
    )
    # Some count reasoning in the total alone, and some give nothing but a total.
    if (total := count["total_tokens"] or count["totalTokenCount"]) > given + made:
        given, made = (given, total - given) if given else (total - made, made)
    read = min(given, read or count["cached_tokens"] or count["cachedContentTokenCount"])
    written = min(given - read, written or count["cache_write_tokens"])
    return Tokens(given - read - written, made, read, written)


class UsageReader:
    """Keeps each count's last value, as a stream's are cumulative."""

    paths = (*_PLACES, *((name,) for name in _OLLAMA_COUNTS))
    clues = (b'_tokens"', b'TokenCount"', b'eval_count"')
    unwraps = True

    def __init__(self) -> None:
        self._counts = _NO_COUNTS
        self.is_complete = False

    def read(self, from_last: Iterable[Any]) -> None:
        found: dict[str, int] = {}
        for document in from_last:
            if counts := _counts(document):
                if not found:
                    self.is_complete = document.get("type") != "message_start"
                found = counts | found
                # Anthropic's last event need not repeat what its first one said.
                if document.get("type") != "message_delta":
                    break
        self._counts = self._counts | found

    @property
    def tokens(self) -> Tokens:
        return _tokens(self._counts)


class TextCounter:
    """Roughly how much the model has written, for a response that never says."""

    def __init__(self) -> None:
        self._pattern: re.Pattern[bytes] | None = None
        self._bytes = 0
        self._is_embeddings = False
        self._reopening = b""  # takes up a text that the last batch ended within

    def feed(self, batch: bytes) -> None:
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
        return tokens_in(self._bytes)
