"""Responses in each provider's shapes, and an origin's answer that serves them."""

import asyncio
import json
import re
from typing import NamedTuple

JSON, EVENTS, LINES = "application/json", "text/event-stream; charset=utf-8", "application/x-ndjson"

# Text that would be taken for usage by anything that only looked for the names.
DECOY = '"}}\n\ndata: {"usage": {"prompt_tokens": 1}, "eval_count": 1, "usageMetadata": {}} é\\'
WORDS = ("Hello", DECOY, "input_tokens")


class Answer(NamedTuple):
    content_type: str
    parts: list[bytes]  # as a server would write them

    @property
    def body(self):
        return b"".join(self.parts)


def encoded(document):
    return json.dumps(document, ensure_ascii=False, separators=(",", ":")).encode()


def whole(document):
    return Answer(JSON, [json.dumps(document, indent=2).encode()])


def events(documents, *last):
    names = [f"event: {each['type']}\n" if "type" in each else "" for each in documents]
    parts = [
        b"%bdata: %b\n\n" % (name.encode(), encoded(each))
        for name, each in zip(names, documents, strict=True)
    ]
    return Answer(EVENTS, [*parts, *last])


def chat(given, made, cached=0, words=WORDS, stream=False, include_usage=True):
    usage = {
        "prompt_tokens": given,
        "completion_tokens": made,
        "total_tokens": given + made,
        "prompt_tokens_details": {"cached_tokens": cached},
        "completion_tokens_details": {"reasoning_tokens": made // 2},
    }
    common = {"id": "chatcmpl-1", "object": "chat.completion", "created": 1, "model": "m"}
    if not stream:
        message = {"role": "assistant", "content": "".join(words)}
        choice = {"index": 0, "message": message, "finish_reason": "stop"}
        return whole(common | {"choices": [choice], "usage": usage})
    common |= {"object": "chat.completion.chunk"} | ({"usage": None} if include_usage else {})
    chunks = [common | {"choices": [{"index": 0, "delta": {"content": word}}]} for word in words]
    chunks += [common | {"choices": [], "usage": usage}] if include_usage else []
    return events(chunks, b"data: [DONE]\n\n")


def responses(given, made, cached=0, words=WORDS, stream=False):
    text = {"type": "output_text", "text": "".join(words), "annotations": []}
    item = {"type": "message", "id": "msg_1", "role": "assistant", "content": [text]}
    usage = {
        "input_tokens": given,
        "input_tokens_details": {"cached_tokens": cached},
        "output_tokens": made,
        "output_tokens_details": {"reasoning_tokens": made // 2},
        "total_tokens": given + made,
    }
    begun = {"id": "resp_1", "object": "response", "output": [], "usage": None}
    ended = begun | {"output": [item], "usage": usage, "metadata": {"usage": "none"}}
    if not stream:
        return whole(ended)
    return events(
        [
            {"type": "response.created", "response": begun},
            *({"type": "response.output_text.delta", "delta": word} for word in words),
            {"type": "response.output_text.done", "text": text["text"]},
            {"type": "response.completed", "response": ended},
        ]
    )


def embeddings(given, vectors=2):
    vector = json.dumps([-0.0123456789] * 1536).encode()
    item = b'{"object": "embedding", "index": %d, "embedding": %b}'
    data = b", ".join(item % (index, vector) for index in range(vectors))
    usage = encoded({"prompt_tokens": given, "total_tokens": given})
    return Answer(JSON, [b'{"object": "list", "data": [%b], "usage": %b}' % (data, usage)])


def anthropic(given, made, cached=0, words=WORDS, stream=False, written=0):
    usage = {
        "input_tokens": given - cached - written,
        "cache_creation_input_tokens": written,
        "cache_read_input_tokens": cached,
        "output_tokens": made,
    }
    message = {"id": "msg_1", "type": "message", "role": "assistant", "model": "m"}
    if not stream:
        tool = {"type": "tool_use", "id": "t", "name": "f", "input": {"usage": {"input_tokens": 1}}}
        content = [{"type": "text", "text": "".join(words)}, tool]
        return whole(message | {"usage": usage, "content": content})
    begun = message | {"content": [], "usage": usage | {"output_tokens": 1}}
    block = {"type": "text", "text": ""}
    return events(
        [
            {"type": "message_start", "message": begun},
            {"type": "content_block_start", "index": 0, "content_block": block},
            *(
                {
                    "type": "content_block_delta",
                    "index": 0,
                    "delta": {"type": "text_delta", "text": word},
                }
                for word in words
            ),
            {"type": "content_block_stop", "index": 0},
            {
                "type": "message_delta",
                "delta": {"stop_reason": "end_turn"},
                "usage": {"input_tokens": None, "output_tokens": made},
            },
            {"type": "message_stop"},
        ]
    )


def gemini(given, made, cached=0, words=WORDS, stream=False):
    """`stream` may also be "array", which is what comes without `?alt=sse`."""

    def chunk(text, made):
        usage = {
            "promptTokenCount": given - 1,
            "toolUsePromptTokenCount": 1,
            "cachedContentTokenCount": cached,
            "candidatesTokenCount": made - made // 2,
            "thoughtsTokenCount": made // 2,
            "totalTokenCount": given + made,
        }
        content = {"role": "model", "parts": [{"text": text}]}
        return {"candidates": [{"content": content}], "usageMetadata": usage}

    if not stream:
        return whole(chunk("".join(words), made))
    chunks = [*(chunk(word, 1) for word in words[:-1]), chunk(words[-1], made)]
    if stream == "array":
        return whole(chunks)
    return Answer(EVENTS, [b"data: %b\r\n\r\n" % encoded(each) for each in chunks])


def interactions(given, made, cached=0, words=WORDS, stream=False):
    usage = {
        "total_input_tokens": given,
        "total_cached_tokens": cached,
        "total_output_tokens": made - made // 2,
        "total_thought_tokens": made // 2,
        "total_tokens": given + made,
    }
    ended = {"id": "i", "status": "completed", "model": "m", "usage": usage}
    if not stream:
        content = [{"type": "text", "text": "".join(words)}]
        return whole(ended | {"steps": [{"type": "model_output", "content": content}]})
    deltas = [{"type": "text", "text": word} for word in words]
    return events(
        [
            *({"event_type": "step.delta", "index": 0, "delta": delta} for delta in deltas),
            {"event_type": "interaction.completed", "interaction": ended},
        ]
    )


def ollama(given, made, words=WORDS, stream=False):
    def line(text, **more):
        return {"model": "m", "message": {"role": "assistant", "content": text}, **more}

    counts = {"done": True, "prompt_eval_count": given, "eval_count": made}
    if not stream:
        return whole(line("".join(words), **counts))
    lines = [*(line(word, done=False) for word in words), line("", **counts)]
    return Answer(LINES, [encoded(each) + b"\n" for each in lines])


class Provider:
    """Answers as the API that the path names. Like OpenAI, it streams usage only if asked."""

    def __init__(self, given, made):
        self.given, self.made = given, made
        self.words = WORDS
        self.piece = None  # the size of each write, if not a part's
        self.cut = None  # how many parts go before the connection closes

    def answer_to(self, request):
        asked, target = json.loads(request.body or "{}"), request.target
        if target.endswith("/models"):
            return whole({"object": "list", "data": [{"id": "m", "object": "model"}]})
        if target.endswith(("/count_tokens", "/input_tokens", ":countTokens")):
            return whole({"input_tokens": self.given, "totalTokens": self.given})
        used = {"given": self.given, "made": self.made, "words": self.words}
        stream = asked.get("stream", False)
        if target.endswith("/completions"):
            wanted = (asked.get("stream_options") or {}).get("include_usage", False)
            return chat(**used, stream=stream, include_usage=wanted)
        if target.endswith("/embeddings"):
            return embeddings(self.given + self.made, len(asked["input"]))
        if "/models/" in target:
            return gemini(**used, stream="alt=sse" in target or (":stream" in target and "array"))
        api = {"responses": responses, "messages": anthropic, "chat": ollama}
        return api[target.rpartition("/")[2]](**used, stream=stream)

    async def __call__(self, request, wire):
        content_type, parts = self.answer_to(request)
        parts = parts[: self.cut]
        if named := re.search(rb'"model": ?("[^"]*")', request.body):
            parts = [re.sub(rb'("model": ?)"m"', rb"\1" + named[1], part) for part in parts]
        if self.piece:
            body = b"".join(parts)
            parts = [body[at : at + self.piece] for at in range(0, len(body), self.piece)]
        wire.send(
            b"HTTP/1.1 200 OK\r\nContent-Type: %b\r\nTransfer-Encoding: chunked\r\n\r\n"
            % content_type.encode()
        )
        for part in parts:
            wire.send(b"%x\r\n%b\r\n" % (len(part), part))
            await asyncio.sleep(0)
        if self.cut is None:
            return b"0\r\n\r\n"
        wire.writer.close()
