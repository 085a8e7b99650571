"""What one request would meet, worked out offline by the limiter that serves."""

from pathlib import Path
from urllib.parse import urlsplit

import click
from multidict import CIMultiDict, CIMultiDictProxy

from gateway.addresses import Networks, parse_address
from gateway.cli.common import config_option, print_table
from gateway.config.limits import Limit
from gateway.config.loading import load
from gateway.http.request import RequestInfo, describe_request
from gateway.limiter.decision import Decision
from gateway.limiter.limiter import Limiter, OfflineLimiter
from gateway.limiter.paths import normalise
from gateway.limiter.router import RouteMatch
from gateway.subjects import display


@click.command()
@config_option
@click.argument("method")
@click.argument("url")
@click.option("-H", "--header", "lines", multiple=True, metavar="'NAME: VALUE'", help="As curl's.")
@click.option("--ip", default="203.0.113.1", metavar="ADDR", help="The address that connects.")
def explain(path: Path, method: str, url: str, lines: tuple[str, ...], ip: str) -> None:
    """Show the route, client and limits that one request would meet."""
    limiter = OfflineLimiter(load(path))
    request = _request(method, url, lines, ip, limiter.settings.server.trusted_proxies)
    decision = limiter.decide(request)
    route, met = decision.route, decision.limits

    facts = {
        "request": f"{request.method} {request.path} on host {request.host}",
        "read as": normalise(request.path) or "/",
        "address": decision.address.subject,
        "client": _client(limiter, decision),
        "tier": decision.client.tier if decision.client else met.tier,
        "route": _route(limiter, route),
        "outcome": _outcome(decision, route),
    }
    if facts["read as"] == request.path:
        del facts["read as"]
    click.echo("\n".join(f"{name:8} {fact}" for name, fact in facts.items()) + "\n")

    charges = zip(met.limits, met.plan.charges, decision.verdict.subjects, strict=True)
    rows = [
        [
            rule.limit + " (shadow)" * rule.shadow,
            display(subject),
            limit.numbers(met.tier),
            f"{cost}, then {limit.cost_from}" if limit.cost_from else str(cost),
        ]
        for limit, (rule, cost), subject in charges
    ]
    if rows:
        print_table(["meets limit", "subject", "allowance", "cost"], rows)
    else:
        click.echo("It meets no limit.")
    reasons = limiter.router.reasons(decision)
    names = {rule.limit for rule, _ in met.plan.charges}
    others = [
        [name, _why_not(limit, reasons[name], route)]
        for name, limit in limiter.settings.limits.items()
        if name not in names
    ]
    if others:
        click.echo()
        print_table(["not limit", "because"], others)


def _request(
    method: str, url: str, lines: tuple[str, ...], ip: str, trusted: Networks
) -> RequestInfo:
    address = parse_address(ip)
    if not address:
        raise click.BadParameter("write an IPv4 or IPv6 address", param_hint="--ip")
    if not all(":" in line for line in lines):
        raise click.BadParameter("write each as 'Name: value'", param_hint="-H")
    if not method.replace("-", "").isalpha():
        raise click.BadParameter("the method comes first, as in: GET /search", param_hint="METHOD")
    pairs = (line.split(":", 1) for line in lines)
    headers = CIMultiDictProxy(CIMultiDict((name.strip(), value.strip()) for name, value in pairs))
    host, target = "localhost", url
    if not url.startswith("/"):
        try:
            parts = urlsplit(url if "://" in url else f"//{url}")
        except ValueError as error:
            raise click.BadParameter(str(error), param_hint="URL") from None
        host, target = parts.netloc.rpartition("@")[2], f"{parts.path or '/'}?{parts.query}"
    return describe_request(
        method.upper(), target, headers.get("Host", host), headers, address, address in trusted
    )


def _client(limiter: Limiter, decision: Decision) -> str:
    if decision.client:
        return decision.client.name
    if decision.unresolved:
        return "unknown offline: keys.lookup or the JWKS would be asked. Shown as if it had no key"
    if (tokens := limiter.authenticator.tokens) and (reason := tokens.last_rejection):
        return f"none: its token is rejected ({reason}), so limits per client count its address"
    return "none: no valid key, so limits per client count its address"


def _route(limiter: Limiter, route: RouteMatch) -> str:
    if route.index is None:
        return "none"
    return f"routes[{route.index}]: {limiter.settings.routes[route.index]}"


def _outcome(decision: Decision, route: RouteMatch) -> str:
    if reply := decision.error:
        return f"{reply.status} {reply.error}: {reply.message}"
    if route.reads_usage:
        return "answered by the gateway with the client's allowances"
    stripped = f", without {route.strip_prefix}" if route.strip_prefix else ""
    return f"forwarded to upstream {route.upstream}{stripped}, if the limits allow"


def _why_not(limit: Limit, reason: str, route: RouteMatch) -> str:
    if reason == "match":
        return "it matches only " + " or ".join(map(str, limit.match or ()))
    if reason == "unless":
        return "its `unless` holds: " + " or ".join(map(str, limit.unless))
    if reason == "tiers":
        return f"tier {route.limits.tier} is unlimited"
    return "the route is exempt" if route.exempt else "such a request meets only limits per ip"
