"""One line for each request. The query is left out: it may hold a key."""

import time
from json.encoder import encode_basestring_ascii as quoted

from gateway.limiter.decision import Outcome
from gateway.limiter.prices import PricedCall
from gateway.metering.tokens import Tokens, total
from gateway.telemetry import logs
from gateway.telemetry.stats import CLIENT_LEFT
from policies.cache import BoundedCache

_SECONDS = BoundedCache[int, str](
    64, lambda second: time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(second))
)
_LONGEST_HOST = 260
_LONGEST_PATH = 2048
_LONGEST_USER_AGENT = 512


def write(outcome: Outcome, seconds: float) -> None:
    """Stamped with when the request arrived, which is when the limits saw it."""
    second, millisecond = divmod(int((time.time() - seconds) * 1000), 1000)
    decision, caller = outcome.decision, outcome.decision.caller
    request, client = caller.request, caller.client
    # Formatted by hand: structlog's chain would cost a fifth of the throughput.
    line = (
        f'{{"event": "request", "level": "info",'
        f' "timestamp": "{_SECONDS[second]}.{millisecond:03}Z",'
        f' "ip": "{caller.address.text}", "method": "{request.method}",'
        f' "host": "{request.host[:_LONGEST_HOST]}",'
        f' "path": {quoted(request.path[:_LONGEST_PATH])},'
        f' "status": {outcome.status or CLIENT_LEFT}, "ms": {seconds * 1000:.1f}'
    )
    if decision.request_id:
        line += f', "request_id": {quoted(decision.request_id)}'
    if user_agent := request.headers.get("User-Agent"):
        line += f', "user_agent": {quoted(user_agent[:_LONGEST_USER_AGENT])}'
    if client:
        line += f', "client": {quoted(client.name)}, "tier": {quoted(client.tier)}'
    if outcome.costs:
        costs = ", ".join(f'"{cost.limit}": {cost.units}' for cost in outcome.costs)
        line += f', "costs": {{{costs}}}'
    if decision.reservation and decision.reservation.llm:
        line += _llm_fields(decision.reservation.llm)
    elif decision.error and decision.error.model:
        line += f', "model": {quoted(decision.error.model)}'
    if decision.refused_by:
        line += f', "limit": "{decision.refused_by.limit}"'
    if outcome.error:
        line += f', "error": "{outcome.error}"'
    logs.write_json(line + "}")


def _llm_fields(call: PricedCall) -> str:
    fields = f', "model": {quoted(call.model)}' if call.model else ""
    if (usage := call.usage) is not None:
        counts = zip(Tokens._fields, total(usage), strict=True)
        tokens = ", ".join([f'"{kind}": {count}' for kind, count in counts if count])
        fields += f', "tokens": {{{tokens}}}, "estimated": {"true" if usage.estimated else "false"}'
    return fields
