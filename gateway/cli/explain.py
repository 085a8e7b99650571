"""`gateway explain`: what one request would meet, worked out offline by the real limiter."""

import os
from pathlib import Path
from urllib.parse import urlsplit

import click
import structlog
from multidict import CIMultiDict, CIMultiDictProxy

from gateway.addresses import Address, parse_address
from gateway.cli.common import config_option, print_table
from gateway.config.advice import named_tiers
from gateway.config.geo import FIELDS
from gateway.config.limits import ANONYMOUS, DEFAULT_TIER, Limit
from gateway.config.loading import load
from gateway.config.values import suggest
from gateway.http.body import MAX_BODY
from gateway.http.request import Headers, RequestInfo, describe_request
from gateway.identity.caller import Client
from gateway.identity.geo import GeoField
from gateway.limiter.decision import Decision
from gateway.limiter.limiter import Limiter
from gateway.limiter.offline import OfflineLimiter
from gateway.rules.readings import normalise, readings
from gateway.rules.routes import RouteMatch
from gateway.subjects import display
from policies.rates import Dollars


@click.command()
@config_option
@click.argument("method")
@click.argument("url")
@click.option("-H", "--header", "lines", multiple=True, metavar="'NAME: VALUE'", help="As curl's.")
@click.option("--ip", default="203.0.113.1", metavar="ADDR", help="The address that connects.")
@click.option("--client", "name", help="As if a token or the lookup service had named this client.")
@click.option("--tier", help="As if it had named this tier.")
@click.option("-d", "--data", metavar="BODY", help="As curl's: a form, JSON, or @FILE.")
def explain(
    path: Path,
    method: str,
    url: str,
    lines: tuple[str, ...],
    ip: str,
    name: str | None,
    tier: str | None,
    data: str | None,
) -> None:
    """Show the route, client and limits that one request would meet."""
    limiter = OfflineLimiter(load(path))
    structlog.configure(logger_factory=structlog.ReturnLoggerFactory())  # nothing is being served
    body = _body(data or "")
    request = _request(method, url, _headers(lines, body), ip, limiter)
    decision = limiter.decide(request, _assumed_client(limiter, request, name, tier), body)
    route, met = decision.route, decision.limits

    facts = {
        "request": f"{request.method} {request.path} on host {request.host}",
        "read as": normalise(request.path) or "/",
        "address": _address(limiter, decision.caller.address),
        "client": _client(limiter, decision),
        "tier": _tier(limiter, decision, tier),
        "route": _route(limiter, route),
        "outcome": _outcome(decision, route),
    }
    if facts["read as"] == request.path:
        del facts["read as"]
    if place := _priority(limiter, route):
        facts["priority"] = place
    if others_read := _other_readings(request.path):
        facts["note"] = f"servers may also read the path as {others_read}; rules on those apply too"
    click.echo("\n".join(f"{name:8} {fact}" for name, fact in facts.items()) + "\n")

    charges = zip(met.met, decision.verdict.plan.charges, decision.verdict.subjects, strict=False)
    rows = [
        [
            each.rule.limit + " (shadow)" * each.rule.shadow,
            " + ".join(map(str, each.limit.per)),
            display(subject),
            each.numbers or "unlimited, but counted",
            _cost(each.limit, each.cost if each.limit.count_status else cost),
        ]
        for each, (_, cost), subject in charges
    ]
    if rows:
        print_table(["meets limit", "per", "subject", "allowance", "cost"], rows)
    else:
        click.echo("It meets no limit.")
    reasons = limiter.router.reasons(decision.caller)
    names = {each.rule.limit for each in met.met}
    others = [
        [other, _why_not(limit, reasons[other], decision)]
        for other, limit in limiter.settings.limits.items()
        if other not in names
    ]
    if others:
        click.echo()
        print_table(["not limit", "because"], others)


def _address(limiter: Limiter, address: Address) -> str:
    geo = limiter.settings.geo
    fields = {name: GeoField(geo, name) for name in FIELDS if geo.with_field(name)}
    places = [field.of[address.text] or f"{name} unknown" for name, field in fields.items()]
    return address.subject + (f" ({', '.join(places)})" if places else "")


def _other_readings(path: str) -> str:
    shown = ("", path.lower(), normalise(path))
    return " or ".join(
        each for each in readings(path) or () if each not in shown and each.isprintable()
    )


def _body(data: str) -> bytes:
    if not data.startswith("@"):
        return os.fsencode(data)
    try:
        with click.open_file(data[1:], "rb") as file:
            body: bytes = file.read(MAX_BODY + 1)
    except OSError as error:
        problem = f"cannot read {data[1:]}: {error.strerror}"
        raise click.BadParameter(problem, param_hint="-d") from None
    if len(body) > MAX_BODY:
        raise click.BadParameter("no limit reads a body of over 32 MiB", param_hint="-d")
    return body


def _headers(lines: tuple[str, ...], body: bytes) -> Headers:
    if not all(":" in line for line in lines):
        raise click.BadParameter("write each as 'Name: value'", param_hint="-H")
    pairs = (line.split(":", 1) for line in lines)
    headers = CIMultiDict((name.strip(), value.strip()) for name, value in pairs)
    if body:
        headers["Content-Length"] = str(len(body))
        headers.setdefault("Content-Type", "application/x-www-form-urlencoded")
    return CIMultiDictProxy(headers)


def _request(method: str, url: str, headers: Headers, ip: str, limiter: Limiter) -> RequestInfo:
    address = parse_address(ip)
    if not address:
        raise click.BadParameter("write an IPv4 or IPv6 address", param_hint="--ip")
    if not method.replace("-", "").isalpha():
        raise click.BadParameter("the method comes first, as in: GET /search", param_hint="METHOD")
    host, target = "localhost", url
    if not url.startswith("/"):
        try:
            parts = urlsplit(url if "://" in url else f"//{url}")
        except ValueError as error:
            raise click.BadParameter(str(error), param_hint="URL") from None
        host, target = parts.netloc.rpartition("@")[2], f"{parts.path or '/'}?{parts.query}"
    trusted = address in limiter.settings.server.trusted_proxies
    return describe_request(
        method.upper(), target, headers.get("Host", host), headers, address, trusted
    )


def _assumed_client(
    limiter: Limiter, request: RequestInfo, name: str | None, tier: str | None
) -> Client | None:
    if not (name or tier) or (not name and tier == ANONYMOUS):
        return None
    caller = limiter.identify(request)
    if caller.client:
        raise click.UsageError(
            f"the request's key already names {caller.client.name}; leave out the key, or"
            " --client and --tier"
        )
    return limiter.authenticator.client(name or "any-client", tier or DEFAULT_TIER)


def _tier(limiter: Limiter, decision: Decision, asked: str | None) -> str:
    if not decision.caller.client:
        return ANONYMOUS
    tier = decision.caller.client.tier
    if asked and asked != tier:
        return f"{tier}: from its [clients] table, which wins over {asked}"
    named = named_tiers(limiter.config)
    if tier not in named | limiter.config.tiers | {DEFAULT_TIER}:
        return f"{tier}: the file does not name it; {suggest(tier, named)}it gets the defaults"
    return tier


def _cost(limit: Limit, units: int) -> str:
    cost = str(Dollars(units) if limit.in_dollars else units)
    if limit.count_status:
        return f"{cost}, if the status is in count_status"
    return f"{cost}, then {limit.cost_from}" if limit.cost_from else cost


def _client(limiter: Limiter, decision: Decision) -> str:
    if decision.caller.client:
        return decision.caller.client.name
    if decision.caller.unresolved:
        return "unknown offline, so its key is ignored here; name it with --client and --tier"
    if (tokens := limiter.authenticator.tokens) and (reason := tokens.last_rejection):
        return f"none: its token is rejected ({reason}), so limits per client count its address"
    return "none: no valid key, so limits per client count its address"


def _route(limiter: Limiter, route: RouteMatch) -> str:
    if route.index is None:
        return "none"
    return f"routes[{route.index}]: {limiter.settings.routes[route.index]}"


def _priority(limiter: Limiter, route: RouteMatch) -> str:
    upstream = limiter.settings.upstreams.get(route.upstream)
    if route.error or not (upstream and upstream.queue and (entries := upstream.queue.priority)):
        return ""
    if not route.has_priority:
        return "last: it meets no entry"
    return f"{route.rank + 1} of {len(entries)}: {entries[route.rank]}"


def _outcome(decision: Decision, route: RouteMatch) -> str:
    if reply := decision.error:
        return f"{reply.status} {reply.error}: {reply.message}"
    if route.reads_usage:
        return "answered by the gateway with the client's allowances"
    if not route.upstream:
        return "passed by [decide], if the limits allow"
    stripped = f", without {route.strip_prefix}" if route.strip_prefix else ""
    return f"forwarded to upstream {route.upstream}{stripped}, if the limits allow"


def _why_not(limit: Limit, reason: str, decision: Decision) -> str:
    if reason == "match":
        return "it matches only " + " or ".join(map(str, limit.match or ()))
    if reason == "unless":
        words = "its `unless` holds: " if limit.unless else "it skips requests "
        return words + " or ".join(map(str, limit.exceptions))
    if reason == "tiers" and limit.challenge and decision.caller.has_key:
        return "a challenge skips requests with a key"
    if reason == "tiers":
        tier = decision.route.limits.tier
        return "this client is unlimited" if limit.numbers(tier) else f"tier {tier} is unlimited"
    if decision.route.exempt:
        return "the route is exempt"
    return "such a request meets only limits per ip"
