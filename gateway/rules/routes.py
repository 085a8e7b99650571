"""What follows for a request from the routes that it matches."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Final, NamedTuple

from gateway.config.sources import Source
from gateway.http.errors import BODY_TOO_LARGE, ErrorReply
from gateway.identity.caller import Caller
from gateway.rules.conditions import Passed
from gateway.rules.extractor import Extractor
from gateway.rules.limit_set import NO_LIMITS, LimitSet
from gateway.rules.paths import NONE
from gateway.rules.patterns import NO_OTHERS
from gateway.rules.readings import has_dot_segment, has_unclear_dot_segment
from policies.model import SECOND

FORBIDDEN: Final = ErrorReply(403, "forbidden", "this request is not allowed here; do not retry it")
NO_ROUTE: Final = ErrorReply(
    404, "no_route", "no route matches this request; check its host and path"
)
KEY_REQUIRED: Final = ErrorReply(401, "key_required", "this path needs a valid key; send one")
TOKEN_REJECTED: Final = ErrorReply(
    401, "key_required", "the token is expired or invalid; get a new one"
)
KEY_UNCHECKED: Final = ErrorReply(
    503, "store_unavailable", "the key cannot be checked just now; retry shortly", SECOND
)
BAD_PREFIX: Final = ErrorReply(
    400, "bad_request", "send the path plainly, without escapes or dot segments"
)
UNCLEAR_PATH: Final = ErrorReply(
    400, "bad_request", "servers would read this path in too many ways; send it plainly"
)
UNCLEAR_HEADERS: Final = ErrorReply(
    400, "bad_request", "a header or a cookie is too long or too often repeated to check; send less"
)


class BodyReader(NamedTuple):
    """A limit, or the routes, with the values that it may need of a body."""

    sources: frozenset[Source]
    shadow: bool = False


@dataclass(frozen=True, slots=True)
class RouteMatch:
    """All that follows from which conditions hold, and from the client's tier and terms."""

    limits: LimitSet
    passed: Passed = (NONE, NO_OTHERS, NONE)
    index: int | None = None
    upstream: str = ""
    error: ErrorReply | None = None
    exempt: bool = False
    reads_usage: bool = False
    requires_key: bool = False
    strip_prefix: str = ""
    restore_prefix: bool = False
    confined: bool = False  # to a prefix or a base path, which dot segments could leave
    diverges: bool = False  # another reading has another upstream, or no route
    sticky: Extractor | None = None
    max_body: int | None = None
    rank: int = 0  # its place in its upstream's `priority`; past the end if that does not list it
    has_priority: bool = False
    # A source that a condition has yet to test, and whether more than a shadow limit depends on it.
    next_test: tuple[Source, bool] | None = None
    # By the limit's name; "" is for the routes. These go through a batch item by item.
    readers: Mapping[str, BodyReader] = field(default_factory=dict)
    untested: bool = False  # while either of those remains, the other fields may still change
    reads_body: bool = False
    shadows_only: bool = False  # nothing but a shadow limit reads the body
    plain: bool = False  # nothing more about the request needs looking at

    def errors(self, caller: Caller) -> Iterator[ErrorReply]:
        request = caller.request
        if self.error:
            yield self.error
        if self.requires_key and not caller.client and not request.is_preflight:
            if caller.key_unchecked:
                yield KEY_UNCHECKED
            yield TOKEN_REJECTED if caller.token_rejected else KEY_REQUIRED
        if self.confined:
            path, prefix = request.path, self.strip_prefix
            inside = path.startswith(prefix) and path[len(prefix) : len(prefix) + 1] in ("", "/")
            if not inside or (("." in path or "%" in path) and has_dot_segment(path)):
                yield BAD_PREFIX
        if self.diverges and has_unclear_dot_segment(request.path):
            yield BAD_PREFIX
        if self.max_body is not None and (request.body_length or 0) > self.max_body:
            yield BODY_TOO_LARGE


class Match:
    """A request's route, the limits that it really meets, and the answer if those let it pass."""

    def __init__(
        self, route: RouteMatch, limits: LimitSet | None, error: ErrorReply | None = None
    ) -> None:
        self.route = route
        self.limits = limits  # None until the body is read
        self.error = error


NO_MATCH: Final = RouteMatch(NO_LIMITS)
