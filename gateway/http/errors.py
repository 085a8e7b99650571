"""Why a request cannot go on, and which side is at fault."""

from typing import NamedTuple

from policies.model import SECOND


class ErrorReply(NamedTuple):
    """A reason, other than a limit, for the gateway to answer a request itself."""

    status: int
    error: str
    message: str
    retry_after: int = 0  # microseconds
    limit: str = ""  # the one that it follows from, if any
    model: str = ""  # likewise, the model that has no price
    banned: str = ""  # the subject of the ban that it follows from; only for the operator


STORE_DOWN = ErrorReply(
    503, "store_unavailable", "the limits cannot be checked just now; retry shortly", SECOND
)
NO_DESCRIPTORS = ErrorReply(
    503, "overloaded", "the gateway has too many connections; retry shortly", SECOND
)
BODY_TOO_LARGE = ErrorReply(
    413, "body_too_large", "the body is larger than this path takes; send less"
)
INTERNAL = ErrorReply(
    500, "internal_error", "the gateway failed; tell its operator, whose log has the cause"
)

_UNAVAILABLE = ErrorReply(
    502, "upstream_unavailable", "the upstream did not answer properly; retry later"
)
_TIMED_OUT = ErrorReply(504, "upstream_timeout", "the upstream did not answer in time; retry later")


class HttpError(Exception):
    """If no response has begun, `reply` is the one to give."""

    def __init__(self, reply: ErrorReply) -> None:
        self.reply = reply


class ClientError(HttpError):
    """The message goes to the client and the log, so it never quotes what the client sent."""

    def __init__(self, message: str, status: int = 400) -> None:
        error = "unsupported_body" if status == 415 else "bad_request"
        super().__init__(ErrorReply(status, error, message))


class UpstreamError(HttpError):
    """`cause` is for the log. The client is told only that the upstream failed."""

    def __init__(self, cause: str, timed_out: bool = False, unanswered: bool = False) -> None:
        super().__init__(_TIMED_OUT if timed_out else _UNAVAILABLE)
        self.cause = cause
        self.unanswered = unanswered  # the connection closed before any byte of a response
