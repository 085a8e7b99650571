"""A request, top to bottom: identify, route, admit, queue, forward, settle, record."""

import contextlib
from time import monotonic

from gateway import outbox
from gateway.engine.directory import Doubt
from gateway.engine.engine import Engine, Policy
from gateway.engine.terms import Terms
from gateway.engine.usage import own_usage
from gateway.engine.visit import Objection
from gateway.reporting import access_log
from gateway.reporting.tally import Tally
from gateway.server.answers import Answers
from gateway.server.request import Failure, Request
from gateway.upstream.metering import Meter
from gateway.upstream.relay import Relay
from policies import receipts
from policies.model import SECOND, Overloaded, StoreUnavailable, Verdict
from policies.queue.dispatcher import Shed, Turn
from policies.stores import Store

_STORE_AWAY = Objection(503, "store_unavailable", "the limits cannot be checked just now", SECOND)
_SHED_MESSAGES = {
    "queue_full": "too many requests are waiting for the upstream",
    "queue_timeout": "the upstream had no turn for this request in time",
    "store_unavailable": _STORE_AWAY.message,
}


class Pipeline:
    """One configuration at work. A reload makes another; a request ends on the one it began on."""

    def __init__(
        self, engine: Engine, store: Store, relays: dict[str, Relay], tally: Tally
    ) -> None:
        self._engine = engine
        self._store = store
        self._relays = relays
        self._tally = tally
        self._answers = Answers(engine.settings.server.cors_origins)
        self._logs_access = engine.settings.log.access

    async def handle(self, request: Request) -> None:
        started = monotonic() if self._logs_access else 0.0
        try:
            self._engine.identify(request, request.connection.trusted)
            address_paid = await self._confirm_keys(request) if request.unconfirmed else None
            policy, terms = self._engine.route(request)

            if address_paid and not address_paid[1].allowed:
                terms, verdict = address_paid
            else:
                terms = terms.address_paid if address_paid else terms
                if terms.limits:
                    verdict = await self._store.admit(terms.plan, terms.subjects(request))
                else:
                    verdict = Verdict(terms.plan, (), True, [], 0)

            if not verdict.allowed:
                self._refuse(request, terms, verdict)
            else:
                self._tally.admitted[terms].append(verdict.subjects)
                if terms.shadows:
                    self._tally.note_shadows(terms, verdict)
                await self._serve(request, policy, terms, verdict)
        except StoreUnavailable:
            self._object(request, _STORE_AWAY, b"")
        except Overloaded as bound:
            self._object(request, Objection(503, "overloaded", str(bound), SECOND), b"")
        finally:
            self._tally.statuses[request.status] += 1
            if self._logs_access:
                access_log.write(request, monotonic() - started)

    async def _confirm_keys(self, request: Request) -> tuple[Terms, Verdict] | None:
        """Ask about the keys that are not known here.

        A stranger's question is paid for first, from the limits on its address, or made-up keys
        could flood the service. A real key gets that back. Otherwise the result is that payment.
        """
        keyring, paid = self._engine.keyring, None
        for key in request.unconfirmed:
            directory = keyring.directory_for(key)
            terms = self._engine.policy(request, request.method).terms.per_address
            if not paid and terms.limits and directory.asking_costs_a_call(key):
                paid = terms, await self._store.admit(terms.plan, terms.subjects(request))
                self._store.release(paid[1])
                if not paid[1].allowed:
                    return paid
            answer = await directory.ask(key)
            keyring.accept(request, key, Doubt.UNANSWERED if answer is Doubt.UNASKED else answer)
        if paid and request.client:
            receipts.settle(self._store, paid[1], dict.fromkeys(range(len(paid[0].limits)), 0))
            return None
        return paid

    async def _serve(
        self, request: Request, policy: Policy, terms: Terms, verdict: Verdict
    ) -> None:
        """Queue, forward and settle an admitted request. Its slots come back on every exit."""
        fields = terms.fields.render(verdict.figures)
        meter = Meter(terms.cost_sources.values()) if terms.cost_sources else None
        relay = self._relays.get(policy.upstream)
        turn = failure = None
        last_bytes = b""
        try:
            try:
                if request.objection or policy.reads_usage or not relay:
                    last_bytes = await self._answer(request, fields)
                elif not request.gone:
                    request.on_leave = request.connection.cancel
                    if relay.queue is not None:
                        turn = await self._queue(request, relay)
                    if self._answers.origins:
                        fields += self._answers.exposure(request)
                    last_bytes = await relay.forward(request, policy, fields, meter)
            except Failure as error:
                failure = error.objection
            finally:
                request.on_leave = None
                if turn and relay and relay.queue is not None:
                    relay.queue.leave(turn)
                released = self._store.release(verdict) if verdict.plan.slots else None
                if not request.sent:
                    receipts.refund_unsent(self._store, verdict)

            # Before the last byte, or the client's next request could find its own slot taken.
            if released:
                with contextlib.suppress(StoreUnavailable):
                    await released
            if failure:
                self._object(request, failure, terms.fields.render(verdict.figures))
            else:
                outbox.post(request.connection.transport, last_bytes)
        finally:
            if relay and (request.sent or (failure and not request.objection)):
                relay.tally.outcomes[failure.error if failure else request.status] += 1
            if terms.settles and request.sent:
                self._settle(request, terms, verdict, meter)

    async def _answer(self, request: Request, fields: bytes) -> bytes:
        if request.objection:
            raise Failure(request.objection)
        if request.is_preflight:
            return self._answers.preflight(request, fields)
        usage = await own_usage(self._engine, self._store, request)
        return self._answers.document(request, usage, fields)

    async def _queue(self, request: Request, relay: Relay) -> Turn:
        assert relay.queue is not None
        joined = monotonic()
        try:
            turn = await relay.queue.enter((request.client or request.address).subject)
        except Shed as shed:
            message = _SHED_MESSAGES[shed.reason]
            raise Failure(Objection(503, shed.reason, message, shed.retry_after)) from None
        relay.tally.waits.append(monotonic() - joined)
        return turn

    def _settle(
        self, request: Request, terms: Terms, verdict: Verdict, meter: Meter | None
    ) -> None:
        figures = meter.figures() if meter else {}
        true_costs = {}
        for index, limit in enumerate(terms.limits):
            if request.status in limit.refund_status:
                true_costs[index] = 0
            elif limit.cost_from:
                if (figure := figures[limit.cost_from]) is not None:
                    true_costs[index] = figure
                else:
                    self._tally.costs_missing[verdict.plan.charges[index].rule.limit] += 1
        receipts.settle(self._store, verdict, true_costs)

    def _refuse(self, request: Request, terms: Terms, verdict: Verdict) -> None:
        response, rule = self._answers.refusal(request, terms, verdict.figures)
        request.outcome = rule.limit
        self._tally.refused[terms, rule].append(verdict.subjects)
        outbox.post(request.connection.transport, response)

    def _object(self, request: Request, objection: Objection, fields: bytes) -> None:
        request.outcome = objection.error
        self._tally.errors[objection.error] += 1
        if request.status:  # too late to say so; and a body that is cut short must not end well
            request.keep_alive = False
            if not request.http11:
                request.connection.abort()
        elif not request.gone:
            request.connection.write(self._answers.objection(request, objection, fields))
