"""A request, top to bottom: identify, route, admit, queue, forward, settle, record."""

import contextlib
from time import monotonic

from gateway import outbox
from gateway.engine.confirmation import confirm_keys
from gateway.engine.engine import Engine, Policy
from gateway.engine.terms import Terms
from gateway.engine.usage import own_usage
from gateway.engine.visit import Objection
from gateway.reporting import access_log
from gateway.reporting.tally import Tally
from gateway.server.answers import STORE_AWAY, Answers
from gateway.server.request import Failure, Request
from gateway.upstream.metering import Meter
from gateway.upstream.relay import Relay
from policies import receipts
from policies.model import SECOND, Overloaded, StoreUnavailable, Verdict
from policies.stores import Store, admit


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
        engine, store = self._engine, self._store
        started = monotonic() if self._logs_access else 0.0
        try:
            engine.identify(request, request.connection.trusted)
            deposit = await confirm_keys(engine, store, request) if request.unconfirmed else None
            policy, terms = engine.route(request)

            if deposit:
                verdict = await deposit.admit(terms, request)
            else:
                verdict = await admit(store, terms.plan, terms.subjects(request))
            if not verdict.allowed:
                self._refuse(request, terms, verdict)
                return

            self._tally.admitted[terms].append(verdict.subjects)
            if terms.shadows:
                self._tally.note_shadows(terms, verdict)
            if request.objection or policy.reads_usage:
                await self._answer(request, terms, verdict)
            else:
                await self._forward(request, policy, terms, verdict)
        except StoreUnavailable:
            self._object(request, STORE_AWAY, b"")
        except Overloaded as bound:
            self._object(request, Objection(503, "overloaded", str(bound), SECOND), b"")
        finally:
            self._tally.statuses[request.status] += 1
            if self._logs_access:
                access_log.write(request, monotonic() - started)

    async def _forward(
        self, request: Request, policy: Policy, terms: Terms, verdict: Verdict
    ) -> None:
        """Queue, forward and settle. Slots come back on every exit, cancellation included."""
        relay, store = self._relays[policy.upstream], self._store
        fields = terms.fields.render(verdict)
        if self._answers.origins:
            fields += self._answers.exposure(request)
        meter = Meter(terms.cost_sources) if terms.cost_sources else None
        ending: bytes | Objection = b""
        try:
            try:
                if not request.gone:
                    request.on_leave = request.connection.cancel
                    ending = await relay.forward(request, policy, fields, meter)
            except Failure as failure:
                ending = failure.objection
            finally:
                request.on_leave = None
                released = store.release(verdict) if verdict.plan.slots else None
                if not request.sent:
                    verdict = receipts.refund_unsent(store, verdict)

            # Before the last byte, or the client's next request could find its own slot taken.
            if released:
                with contextlib.suppress(StoreUnavailable):
                    await released
            if isinstance(ending, bytes):
                outbox.post(request.connection.transport, ending)
            else:
                self._object(request, ending, terms.fields.render(verdict))
        finally:
            relay.tally.outcomes[request.outcome or request.status] += 1
            if terms.settles and request.sent:
                self._settle(request, terms, verdict, meter)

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

    async def _answer(self, request: Request, terms: Terms, verdict: Verdict) -> None:
        """A request that is not for any upstream."""
        self._store.release(verdict)
        fields = terms.fields.render(verdict)
        if request.objection:
            self._object(request, request.objection, fields)
        elif request.is_preflight:
            request.connection.write(self._answers.preflight(request, fields))
        else:
            usage = await own_usage(self._engine, self._store, request)
            request.connection.write(self._answers.document(request, usage, fields))

    def _refuse(self, request: Request, terms: Terms, verdict: Verdict) -> None:
        response, rule = self._answers.refusal(request, terms, verdict)
        request.outcome = rule.limit
        self._tally.refused[terms, rule].append(verdict.subjects)
        outbox.post(request.connection.transport, response)

    def _object(self, request: Request, objection: Objection, fields: bytes) -> None:
        if request.gone:
            return
        request.outcome = objection.error
        self._tally.errors[objection.error] += 1
        if not request.status:
            request.connection.write(self._answers.objection(request, objection, fields))
            return
        # Too late to say so; and a body that is cut short must not end well.
        request.keep_alive = False
        if not request.http11:
            request.connection.abort()
