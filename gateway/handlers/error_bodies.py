"""The bodies of the gateway's own errors: in the API's format, or as a page for a browser."""

import html
import json
import re
from collections.abc import Callable
from http import HTTPStatus
from importlib.resources import files

from gateway.http.errors import ErrorReply
from policies.model import SECOND

BUILT_IN_PAGE = files("gateway.handlers").joinpath("page.html").read_text("utf-8")

_PLACEHOLDER = re.compile(r"\{(status|message|retry_after|request_id)\}")
_REFUSALS = {
    "rate_limited": "too many requests for limit {limit}; retry in {wait}",
    "quota_exceeded": "quota {limit} is used up; it starts again in {wait}",
    "too_many_in_flight": "too many requests at once for limit {limit}; retry when one has ended",
}
_OPENAI_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_SPANS = (("day", 86_400), ("hour", 3600), ("minute", 60))

Format = tuple[bytes, Callable[[ErrorReply], object]]  # the Content-Type, and the document


def whole_seconds(reply: ErrorReply) -> int:
    return -(-reply.retry_after // SECOND)


def _in_words(seconds: int) -> str:
    """Never less than the true wait."""
    unit, length = next((span for span in _SPANS if seconds > 2 * span[1]), ("second", 1))
    count = -(-seconds // length)
    return f"{count} {unit}{'s' * (count != 1)}"


def message_of(reply: ErrorReply) -> str:
    """A limit's refusal comes without one, since the default format shows none."""
    wait = _in_words(whole_seconds(reply))
    return reply.message or _REFUSALS[reply.error].format(limit=reply.limit, wait=wait)


def _gateway(reply: ErrorReply) -> dict[str, object]:
    members = {
        "error": reply.error,
        "message": reply.message,
        "limit": reply.limit,
        "retry_after_seconds": whole_seconds(reply),
    }
    return {name: value for name, value in members.items() if value}


def _problem(reply: ErrorReply) -> object:
    """RFC 9457."""
    title = HTTPStatus(reply.status).phrase
    head = {"type": "about:blank", "title": title, "status": reply.status}
    return head | {"detail": message_of(reply)} | _gateway(reply)


def _openai(reply: ErrorReply) -> object:
    kind = "server_error" if reply.status >= 500 else "invalid_request_error"
    kind = _OPENAI_TYPES.get(reply.status, kind)
    return {"error": {"message": message_of(reply), "type": kind, "code": reply.error}}


_FORMATS: dict[str, Format] = {
    "gateway": (b"application/json", _gateway),
    "problem": (b"application/problem+json", _problem),
    "openai": (b"application/json", _openai),
}


def as_json(style: str, reply: ErrorReply) -> tuple[bytes, bytes]:
    """The Content-Type line, and the body."""
    content_type, document = _FORMATS[style]
    return b"Content-Type: %b\r\n" % content_type, json.dumps(document(reply)).encode() + b"\n"


def as_page(template: str, reply: ErrorReply, request_id: str) -> tuple[bytes, bytes]:
    message = message_of(reply)
    values = {
        "status": reply.status,
        "message": f"{message[0].upper()}{message[1:]}.",
        "retry_after": whole_seconds(reply) or "",
        "request_id": request_id,
    }
    page = _PLACEHOLDER.sub(lambda found: html.escape(str(values[found[1]])), template)
    return b"Content-Type: text/html; charset=utf-8\r\n", page.encode()
