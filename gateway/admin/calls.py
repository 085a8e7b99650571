"""What happens around every route that changes something: its audit entry, and Idempotency-Key.

The entry is stored before the change, as unconfirmed, and the same write claims the key. So
whatever fails later, no change is without its entry. Afterwards one write confirms the entry and
keeps the answer for retries, or removes both if the call was refused.
"""

import asyncio
import contextlib
import hashlib
import json
import re
import secrets
from time import monotonic

import structlog
from aiohttp import web
from aiohttp.typedefs import Handler

from gateway.admin.access import OPERATOR, address_of
from gateway.admin.common import Action, AdminError, error_response
from gateway.admin.trail import TRAIL
from gateway.control import audit
from gateway.control.actor import Actor
from gateway.control.call_states import CallState
from policies.audit.model import Claim, new_id
from policies.background import repeat
from policies.clock import wall_clock
from policies.model import StoreUnavailable

KEY_HEADER = "Idempotency-Key"

_KEY = re.compile(r"[ -~]{1,255}")
# A running call rewrites its claim. One that stays the same for long was left by a dead gateway.
_RENEW_EVERY = 2.0
_ABANDONED_AFTER = 8.0
_POLL_EVERY = 0.1
_LONGEST_WAIT = 30.0  # how long a retry waits for an earlier try that is still running
_LONGEST_DESCRIBED = 2**17  # bytes of a body
_MOST_DETAILS = 12
_DETAIL_NAME = re.compile("[a-z_]{1,20}")

log = structlog.get_logger()


def _replay(state: CallState) -> web.Response:
    headers = {"Idempotent-Replayed": "true"}
    return web.Response(text=state.text, content_type=state.content_type, headers=headers)


class Call:
    """One request to a route that `changes` something. The route gets it from `call_of`."""

    def __init__(self, request: web.Request, action: Action, body: bytes, key: str) -> None:
        self.body = body
        self.actor = Actor(request[OPERATOR].token or "", address_of(request), new_id(wall_clock()))
        self._request = request
        self._action = action
        self._trail = request.app[TRAIL]
        self._key = key
        self._claimed = ""  # the state that we last wrote
        self._resumed = False  # an earlier attempt may have made the change
        self._last_line = ""
        self._record = audit.Record(*self.actor[:2], action.name, "", {}, "", confirmed=False)

    def describe(self, *, action: str = "", who: str | None = None, **details: object) -> None:
        """Corrects the audit entry, which was made from the request. Never pass a key.

        A `who` that is no known client or address is kept as a hash, unless it is given here.
        """
        record = self._record
        texts = {name: str(value) for name, value in details.items() if value is not None}
        self._record = record._replace(
            action=action or record.action,
            who=(who or record.who)[: audit.LONGEST_TEXT],
            details=record.details | texts,
        )

    def ends_with(self, line: bytes) -> bytes:
        """Marks a streamed answer as a success. A retry gets only this line."""
        self._last_line = line.decode()
        return line

    async def forget(self, name: str) -> None:
        """Masks a client's name in the audit trail and the kept answers, and in this entry."""
        self._record = audit.Record.decode(audit.without_name(self._record.encode(), name))
        await self._trail.forget(name)

    async def run(self, handler: Handler) -> web.StreamResponse:
        try:
            self._record = await self._trail.without_keys(self._as_requested())
            if earlier := await self._begin():
                return earlier
        except StoreUnavailable as cause:
            if not self._action.needs_store:
                return await self._run_unrecorded(handler, cause)
            # The write may yet arrive, and must then be undone.
            if not self._resumed:
                self._trail.write_later((self.actor.call, ""), self._claim(""), cause)
            log.error("change_failed", cause=str(cause))
            problem = f"the store did not answer, so this call changed nothing: {cause}"
            return error_response(503, "store_unavailable", problem, changed=False)
        renewing, response = repeat(self._renew, _RENEW_EVERY), None
        try:
            return (response := await handler(self._request))
        finally:
            renewing.cancel()
            record, claim = self._outcome(response)
            try:
                await self._trail.write([(self.actor.call, record)], claim)
            except StoreUnavailable as cause:
                self._trail.write_later((self.actor.call, record), claim, cause)

    async def _run_unrecorded(
        self, handler: Handler, cause: StoreUnavailable
    ) -> web.StreamResponse:
        known = self._trail.unstored_state(self._key)
        if known and (state := CallState.decode(known)).stage == "done":
            return _replay(state)
        response = None
        try:
            return (response := await handler(self._request))
        finally:
            record, claim = self._outcome(response)
            if claim and claim.expected is not None:  # ours was never stored, so it would not match
                claim = None
            self._trail.write_later((self.actor.call, record), claim, cause)

    def _as_requested(self) -> audit.Record:
        """From the path, the query and the members of a JSON body."""
        given: dict[str, object] = {}
        with contextlib.suppress(ValueError, RecursionError):
            if len(self.body) <= _LONGEST_DESCRIBED:
                content = json.loads(self.body, parse_float=str)
                given = content if isinstance(content, dict) else {}
        given = {**self._request.query, **given, **self._request.match_info}
        texts = {
            name: str(value).strip().encode(errors="replace").decode()
            for name, value in given.items()
            if isinstance(value, str | int) and _DETAIL_NAME.fullmatch(name)
        }
        if key := texts.pop("key", ""):
            texts = {name: text.replace(key, audit.hashed(key)) for name, text in texts.items()}
        names = texts.pop("who", ""), texts.pop("client", ""), key and audit.hashed(key)
        who, reason = next(filter(None, names), "").removeprefix("@"), texts.pop("reason", "")
        details = dict(list(texts.items())[:_MOST_DETAILS])
        return self._record._replace(who=who, details=details, reason=reason)

    def _claim(self, state: str) -> Claim | None:
        return Claim(self._key, self._claimed, state) if self._key else None

    def _running(self) -> str:
        return CallState(self.actor.call, "running", secrets.token_hex(8)).encode()

    async def _begin(self) -> web.Response | None:
        """Stores the entry and claims the key, or returns the answer for a repeated call."""
        if self._trail.unstored_state(self._key) is not None:  # an earlier try's outcome is waiting
            await self._trail.catch_up()
        started = changed = monotonic()
        fresh, expected, seen = self.actor, "", ""
        while True:
            self._claimed, self._resumed = self._running(), bool(expected)
            claim = Claim(self._key, expected, self._claimed) if self._key else None
            found = await self._trail.write([(self.actor.call, self._record.encode())], claim)
            if found is None or found == self._claimed:
                return None
            self.actor, expected, now = fresh, "", monotonic()
            if not found:
                continue
            if found != seen:
                seen, changed = found, now
            state = CallState.decode(found)
            if state.stage == "done":
                return _replay(state)
            if state.stage == "unconfirmed" or now - changed > _ABANDONED_AFTER:
                if not self._action.repeatable:
                    problem = "an earlier try may have made this change; look before you repeat it"
                    return error_response(409, "outcome_unknown", problem)
                self.actor, expected = fresh._replace(call=state.entry), found
            elif now - started > _LONGEST_WAIT:
                return error_response(409, "in_progress", "an earlier try is still running")
            else:
                await asyncio.sleep(_POLL_EVERY)

    async def _renew(self) -> None:
        with contextlib.suppress(StoreUnavailable):
            if (claim := self._claim(self._running())) and not await self._trail.write([], claim):
                self._claimed = claim.new

    def _outcome(self, response: web.StreamResponse | None) -> tuple[str, Claim | None]:
        """The entry's record and the key's claim, as they should now be stored."""
        status = response.status if response is not None else 500
        answer = response.text if isinstance(response, web.Response) else self._last_line
        if response is not None and status < 300 and answer:
            done = CallState(self.actor.call, "done", answer, response.content_type).encode()
            claim = Claim(self._key, None, done) if self._key else None
            return self._record._replace(confirmed=True).encode(), claim
        if 400 <= status < 500 and not self._resumed:
            return "", self._claim("")
        return self._record.encode(), self._claim(
            CallState(self.actor.call, "unconfirmed").encode()
        )


_CALL = web.RequestKey("call", Call)


def call_of(request: web.Request) -> Call:
    return request[_CALL]


async def run_change(request: web.Request, action: Action, handler: Handler) -> web.StreamResponse:
    """`handler` must answer with its errors, not raise them. A 4xx says that nothing changed."""
    keys = request.headers.getall(KEY_HEADER, [])
    if len(keys) > 1 or not all(map(_KEY.fullmatch, keys)):
        raise AdminError(400, "bad_request", f"give one {KEY_HEADER}, of 1 to 255 ASCII characters")
    body, key = await action.receive(request), ""
    if keys:
        scope = [request[OPERATOR].token, keys[0], request.method, request.raw_path]
        fingerprint = hashlib.sha256(json.dumps(scope).encode())
        await asyncio.to_thread(fingerprint.update, body)  # it may be a whole backup
        key = fingerprint.hexdigest()
    request[_CALL] = call = Call(request, action, body, key)
    return await call.run(handler)
