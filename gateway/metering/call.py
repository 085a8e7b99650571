"""What a request to an LLM asks for: how many tokens at most, and whether as a stream."""

from typing import Any, NamedTuple

from gateway.http.errors import ClientError, ErrorReply, HttpError
from gateway.http.json_body import pairs_of
from gateway.metering.text import tokens_in

DEFAULT_OUTPUT = 1024
# Past this many values a body is not looked through, and its whole length counts as text.
MAX_VALUES = 20_000
# Of the call, or of its settings. The longest lists of parameters have under a hundred.
MAX_FIELDS = 256
MAX_FALLBACKS = 16
MAX_NEW_MESSAGES = 256  # so far back, a conversation is searched for the model's last turn

BACKGROUND = ErrorReply(
    400,
    "bad_request",
    "a background response reports no usage, so it cannot be metered; leave background out",
)

_NOT_TEXT = frozenset(
    {"model", "role", "type", "encrypted_content", "signature", "thoughtSignature"}
)
_MAY_BE_MEDIA = frozenset(
    {"url", "image_url", "audio_url", "video_url", "file_url", "uri", "file_uri", "fileUri"}
    | {"data", "file_data", "file_id", "images", "result", "id"}
)
# These bring in context that the provider keeps.
_STORED = frozenset(
    {"previous_response_id", "previous_interaction_id", "conversation"}
    | {"cachedcontent", "cached_content"}
)
_CONVERSATIONS = ("messages", "input", "contents")
_SETTINGS = ("generationconfig", "generation_config", "options")  # Gemini's and Ollama's
_MAX_OUTPUT = frozenset(
    {"max_tokens", "max_completion_tokens", "max_output_tokens", "maxoutputtokens", "num_predict"}
)
_ANSWERS = frozenset({"n", "best_of", "candidatecount", "candidate_count"})
_STREAM_UNASKED = (":streamgeneratecontent", "/api/chat", "/api/generate")
_FALSE = (None, False, "", "false")


class Call(NamedTuple):
    prompt: int  # the tokens of its text
    resent: int  # those up to the model's last turn, which a provider has probably cached
    is_sized: bool  # whether that text is all its input
    output: int  # the most that it may write, or a default
    states_output: bool
    fallbacks: list[str]  # the other models that it may go to
    has_hosted_tools: bool  # which the provider runs, perhaps for a fee
    streams: bool
    withholds_usage: bool  # a stream that reports usage only if asked, and was not
    has_stream_options: bool


def read_call(path: str, document: Any, body_length: int) -> Call:
    """`path` is the normalised one. Raises HttpError for a call that cannot be metered.

    Without a `document`, as for a form, the input is not sized.
    """
    fields = _folded(document)
    if fields.get("background") not in _FALSE:
        raise HttpError(BACKGROUND)
    streams = fields.get("stream", path.endswith(_STREAM_UNASKED)) not in _FALSE
    withholds_usage = False
    if streams and path.endswith("/completions"):
        options = _folded(fields.get("stream_options")) and document.get("stream_options")
        withholds_usage = not (options and options.get("include_usage") is True)
    prompt, is_sized = _input(document, body_length)
    stored_prompt = isinstance(fields.get("prompt"), dict)
    stored = stored_prompt or any(map(fields.get, _STORED))
    fallbacks = _fallbacks(fields.get("fallbacks"))
    each, answers = _output(fields, fallbacks)
    return Call(
        prompt,
        _resent(fields, prompt, body_length),
        is_sized and not stored and document is not None,
        (each or DEFAULT_OUTPUT) * answers,
        each > 0,
        [model for one in fallbacks if isinstance(model := one.get("model"), str)],
        stored_prompt or _any_hosted(fields.get("tools")),
        streams,
        withholds_usage,
        "stream_options" in fields,
    )


def _resent(fields: dict[str, Any], prompt: int, body_length: int) -> int:
    for name in _CONVERSATIONS:
        if isinstance(messages := fields.get(name), list):
            recent = messages[-MAX_NEW_MESSAGES:]
            for at in range(len(recent) - 1, -1, -1):
                if _is_the_models(recent[at]):
                    return max(0, prompt - _input(recent[at:], body_length)[0])
    return 0


def _is_the_models(message: Any) -> bool:
    """In the Responses API, its call of a tool has no role."""
    return isinstance(message, dict) and (
        message.get("role") in ("assistant", "model")
        or message.get("type") in ("function_call", "custom_tool_call")
    )


def _any_hosted(tools: Any) -> bool:
    """Gemini's have no type. Nor need Anthropic's own functions, but those have a name."""
    if not isinstance(tools, list):
        return False
    return len(tools) > MAX_FIELDS or any(
        isinstance(tool, dict) and tool.get("type") != "function" and "name" not in tool
        for tool in tools
    )


def _fallbacks(listed: Any) -> list[dict[str, Any]]:
    """Anthropic's are objects, and LiteLLM's may be names."""
    if not isinstance(listed, list):
        return []
    if len(listed) > MAX_FALLBACKS:
        raise ClientError(f"the call has over {MAX_FALLBACKS} fallbacks; send fewer")
    return [{"model": each} if isinstance(each, str) else _folded(each) for each in listed]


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


def _output(fields: dict[str, Any], fallbacks: list[dict[str, Any]]) -> tuple[int, int]:
    """The stated maximum of one answer, or 0; and the number of answers."""
    each = answers = 0
    nested = [_folded(fields[name]) for name in _SETTINGS if name in fields]
    for settings in [fields, *nested, *fallbacks]:
        for name, value in settings.items():
            if type(value) in (int, float) and 0 < value < 2**63:
                if name in _MAX_OUTPUT:
                    each = max(each, int(value))
                elif name in _ANSWERS:
                    answers = max(answers, int(value))
    prompts = fields.get("prompt")
    several = isinstance(prompts, list) and prompts and isinstance(prompts[0], str | list)
    return each, (answers or 1) * (len(prompts or ()) if several else 1)


def _input(document: Any, body_length: int) -> tuple[int, bool]:
    """The tokens of its text, and whether that is all of it.

    Media count for nothing: what they cost has little to do with their size.
    """
    text_bytes = token_ids = 0
    values, is_all = [document], True
    for value in values:
        if isinstance(value, str):
            text_bytes += len(value if value.isascii() else value.encode(errors="replace"))
        elif isinstance(value, list) and value and type(value[0]) is int:
            token_ids += len(value)
        elif isinstance(value, (list, dict)) and len(values) + len(value) > MAX_VALUES:
            return tokens_in(body_length), is_all
        elif isinstance(value, list):
            values += value
        elif isinstance(value, dict):
            for name, member in value.items():
                if name in _MAY_BE_MEDIA and _is_media(name, member, value.get("type")):
                    is_all = False
                elif not (name in _NOT_TEXT and isinstance(member, str)):
                    values.append(member)
    return tokens_in(text_bytes) + token_ids, is_all


def _is_media(name: str, value: Any, kind: Any) -> bool:
    """`kind` is the type of the object that has this member."""
    if name == "images":
        return isinstance(value, list) and bool(value)
    if name == "result":
        return bool(kind == "image_generation_call")
    if name == "id":
        return bool(kind == "item_reference")
    return isinstance(value, str) and not (name == "data" and kind == "text")
