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

_PLACEHOLDER = re.compile(r"\{(status|title|message|retry_after|request_id)\}")
_REFUSALS = {
    "rate_limited": "too many requests for limit {limit}; retry in {wait}",
    "quota_exceeded": "quota {limit} is used up; it starts again in {wait}",
    "too_many_in_flight": "too many requests at once for limit {limit}; retry when one has ended",
}
_BUSY = "This site is very busy just now."
_DOWN = "This site is not answering just now."
# For people, who know nothing of limits, queues or upstreams. Other errors show their own message.
_IN_PLAIN_WORDS = {
    "rate_limited": "Too many requests were sent in a short time.",
    "quota_exceeded": "The allowance for this period is used up.",
    "too_many_in_flight": "Too many requests are open at once.",
    "banned": "You are blocked from this site. If that is a mistake, tell the site's owner.",
    "forbidden": "You do not have access to this page.",
    "no_route": "There is no page at this address.",
    "body_too_large": "What you sent is too large.",
    "internal_error": "Something went wrong on this site. If it goes on, tell the site's owner.",
    **dict.fromkeys(("queue_full", "queue_timeout", "overloaded"), _BUSY),
    **dict.fromkeys(("store_unavailable", "upstream_unavailable", "upstream_timeout"), _DOWN),
}
_WAITING = (
    "One moment, please",
    "This site is very busy. This page will try again by itself every few seconds, so keep it"
    " open. To keep your place, allow cookies for this site.",
)
_SEND_AGAIN = (
    "Please send the form again",
    "This site is very busy, and your form was not received. Reload this page to send it again, or"
    " go back to the form. If you keep seeing this, allow cookies for this site.",
)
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
    message = _IN_PLAIN_WORDS.get(reply.error) or f"{reply.message[:1].upper()}{reply.message[1:]}."
    if reply.retry_after:
        message += f" Try again in {_in_words(whole_seconds(reply))}."
    elif reply.status in (502, 504):
        message += " Try again later."
    return _filled(template, reply, request_id, "This page could not be loaded", message)


def as_waiting_page(
    template: str, reply: ErrorReply, request_id: str, reloads: bool
) -> tuple[bytes, bytes]:
    return _filled(template, reply, request_id, *(_WAITING if reloads else _SEND_AGAIN))


def _filled(
    template: str, reply: ErrorReply, request_id: str, title: str, message: str
) -> tuple[bytes, bytes]:
    values = {
        "status": reply.status,
        "title": title,
        "message": message,
        "retry_after": whole_seconds(reply) or "",
        "request_id": request_id,
    }
    page = _PLACEHOLDER.sub(lambda found: html.escape(str(values[found[1]])), template)
    return b"Content-Type: text/html; charset=utf-8\r\n", page.encode()
