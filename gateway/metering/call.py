"""What a request to an LLM asks for: which model, and how many tokens at most."""

import re
from typing import Any, NamedTuple

from gateway.http.errors import ClientError, ErrorReply, HttpError
from gateway.http.json_body import pairs_of
from gateway.metering.tokens import Tokens, tokens_in

DEFAULT_OUTPUT = 1024
# Past this many values a body is not looked through, and its whole length counts as text.
MAX_VALUES = 20_000
# Of the call, or of its settings. The longest lists of parameters have under a hundred.
MAX_FIELDS = 256

BACKGROUND = ErrorReply(
    400,
    "bad_request",
    "a background response reports no usage, so it cannot be metered; leave background out",
)

# Gemini's and Azure's. They go by the path, whatever the body says.
_MODEL_IN_PATH = re.compile(r"/(?:tuned)?models/([^/]+):\w+$|/deployments/([^/]+)/")
_NOT_TEXT = frozenset({"model", "role", "type", "file_data", "encrypted_content", "signature"})
_URLS = frozenset({"url", "image_url", "audio_url", "video_url"})
_SETTINGS = ("generationconfig", "generation_config", "options")  # Gemini's and Ollama's
_MAX_OUTPUT = frozenset(
    {"max_tokens", "max_completion_tokens", "max_output_tokens", "maxoutputtokens", "num_predict"}
)
_ANSWERS = frozenset({"n", "best_of", "candidatecount", "candidate_count"})
_FALSE = (None, False, "", "false")


class Call(NamedTuple):
    model: str
    most: Tokens  # its text, and its maximum output
    withholds_usage: bool  # a stream that reports usage only if asked, and was not
    has_stream_options: bool


def read_call(path: str, document: Any, body_length: int) -> Call:
    """`path` is the normalised one. Raises HttpError for a call that cannot be metered."""
    fields = _folded(document)
    if fields.get("background") not in _FALSE:
        raise HttpError(BACKGROUND)
    in_path = _MODEL_IN_PATH.search(path)
    model = in_path[1] or in_path[2] if in_path else fields.get("model")
    withholds_usage = False
    if fields.get("stream") not in _FALSE and path.endswith("/completions"):
        options = _folded(fields.get("stream_options")) and document.get("stream_options")
        withholds_usage = not (options and options.get("include_usage") is True)
    return Call(
        model if isinstance(model, str) else "",
        Tokens(_input(document, body_length), _output(fields)),
        withholds_usage,
        "stream_options" in fields,
    )


def _folded(value: Any) -> dict[str, Any]:
    """Go takes a name in any letter case, and parsers differ on which of two counts."""
    if not isinstance(value, dict):
        return {}
    fields: dict[str, Any] = {}
    for number, (name, each) in enumerate(pairs_of(value)):
        if number == MAX_FIELDS:
            raise ClientError(f"the call has over {MAX_FIELDS} parameters; send fewer")
        first = fields.setdefault(name.casefold(), each)
        if first is not each and (isinstance(each, (list, dict)) or first != each):
            raise ClientError("a field of the body is repeated; send it once")
    return fields


def _output(fields: dict[str, Any]) -> int:
    each = answers = 0
    for settings in fields, *[_folded(fields[name]) for name in _SETTINGS if name in fields]:
        for name, value in settings.items():
            if type(value) in (int, float) and 0 < value < 2**63:
                if name in _MAX_OUTPUT:
                    each = max(each, int(value))
                elif name in _ANSWERS:
                    answers = max(answers, int(value))
    prompts = fields.get("prompt")
    several = isinstance(prompts, list) and prompts and isinstance(prompts[0], str | list)
    return (each or DEFAULT_OUTPUT) * (answers or 1) * (len(prompts or ()) if several else 1)


def _input(document: Any, body_length: int) -> int:
    """Media count for nothing: what they cost has little to do with their size."""
    text_bytes = token_ids = 0
    values = [document]
    for value in values:
        if isinstance(value, str):
            text_bytes += len(value if value.isascii() else value.encode(errors="replace"))
        elif isinstance(value, list) and value and type(value[0]) is int:
            token_ids += len(value)
        elif isinstance(value, (list, dict)):
            if len(values) + len(value) > MAX_VALUES:
                return tokens_in(body_length)
            values += value if isinstance(value, list) else _text_members(value)
    return tokens_in(text_bytes) + token_ids


def _text_members(fields: dict[str, Any]) -> list[Any]:
    return [
        value
        for name, value in fields.items()
        if not (
            (isinstance(value, str) and (name in _NOT_TEXT or name in _URLS))
            or (name == "data" and isinstance(value, str) and fields.get("type") != "text")
            or name == "images"
        )
    ]
