"""A provider with a prompt cache, a tokenizer and a bill of its own, to check the gateway's by."""

import asyncio
import contextlib
import math
from decimal import Decimal
from typing import NamedTuple

from tests.support import llm

# Dollars for a million tokens: of input, of the cache's reads and its writes, and of output.
PRICES = {"gpt-4o": ("2.5", "1.25", "2.5", "10"), "claude": ("3", "0.3", "3.75", "15")}
BYTES_PER_TOKEN = 3.9  # the gateway assumes four
WORD, WORD_TOKENS = "and so on and so forth ", 6
SLOW_WORD = 0.08  # seconds, which is 75 tokens a second

HEAD = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"
ERROR = llm.events([{"type": "error", "error": {"type": "overloaded_error", "message": "Busy"}}])


class Script(NamedTuple):
    """What becomes of one call. Its fate comes after `turn` of its `words`."""

    fate: str  # "done", "cancelled", "cut" or "error"
    words: int
    turn: int


class Charge(NamedTuple):
    model: str
    uncached: int  # tokens, output included
    cost: int  # in millionths of a dollar


class BillingProvider:
    """Streams OpenAI's chat and Responses, and Anthropic's messages. A User-Agent names a call."""

    def __init__(self):
        self.scripts = {}
        self.bill = {}
        self.open = self.paused = 0
        self._go_on = asyncio.Event()
        self._go_on.set()
        self._cache = set()

    @contextlib.contextmanager
    def pausing(self):
        """Meanwhile, each call stops just before its fate."""
        self._go_on.clear()
        try:
            yield
        finally:
            self._go_on.set()

    def _read_prompt(self, asked):
        """Its tokens, and those of its longest run of first messages that has been seen before."""
        prefix, given, cached = asked["model"], 0, 0
        for message in asked.get("messages") or asked["input"]:
            prefix = hash((prefix, message["content"]))
            given += math.ceil(len(message["content"]) / BYTES_PER_TOKEN) + 3
            cached = given if prefix in self._cache else cached
            self._cache.add(prefix)
        return given, cached

    async def __call__(self, request, wire):
        name, asked = request.headers["User-Agent"], request.json
        script, model = self.scripts[name], asked["model"]
        given, cached = self._read_prompt(asked)
        written = given - cached if model == "claude" else 0
        used = given, script.words * WORD_TOKENS, cached, [WORD] * script.words, True
        if request.target.endswith("/messages"):
            answer = llm.anthropic(*used, written=written)
        elif request.target.endswith("/responses"):
            answer = llm.responses(*used)
        else:
            answer = llm.chat(*used, asked.get("stream_options", {}).get("include_usage"))
        parts = [part.replace(b'"m"', b'"%b"' % model.encode()) for part in answer.parts]
        self.open += 1
        made = await self._stream(parts, script, wire) * WORD_TOKENS
        tokens = given - cached - written, cached, written, made
        cost = sum(n * Decimal(price) for n, price in zip(tokens, PRICES[model], strict=True))
        self.bill[name] = Charge(model, given - cached + made, math.ceil(cost))
        self.open -= 1

    async def _stream(self, parts, script, wire):
        """Returns how many words it wrote. It stops when its caller hangs up."""

        def send(part):
            wire.send(b"%x\r\n%b\r\n" % (len(part), part))

        wire.send(HEAD)
        words = 0
        for part in parts:
            if words < script.words and WORD.encode() in part:
                if words == script.turn:
                    self.paused += 1
                    await self._go_on.wait()
                    self.paused -= 1
                if words >= script.turn and script.fate == "cancelled":
                    await asyncio.sleep(SLOW_WORD)
                if wire.ended or (words == script.turn and script.fate == "cut"):
                    wire.close()
                    return words
                if words == script.turn and script.fate == "error":
                    send(ERROR.body)
                    break
                words += 1
            send(part)
        send(b"")
        return words
