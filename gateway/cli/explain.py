"""What one request would meet, worked out offline by the engine that serves."""

from pathlib import Path
from urllib.parse import urlsplit

import click
from multidict import CIMultiDict, CIMultiDictProxy

from gateway.cli.common import config_option, print_table
from gateway.config.limits import Limit
from gateway.config.loading import load
from gateway.engine.addresses import parse_address
from gateway.engine.engine import Engine, Policy
from gateway.engine.paths import normalise
from gateway.engine.subjects import display
from gateway.engine.visit import Visit


@click.command()
@config_option
@click.argument("method")
@click.argument("url")
@click.option("-H", "--header", "lines", multiple=True, metavar="'NAME: VALUE'", help="As curl's.")
@click.option("--ip", default="203.0.113.1", metavar="ADDR", help="The address that connects.")
def explain(path: Path, method: str, url: str, lines: tuple[str, ...], ip: str) -> None:
    """Show the route, client and limits that one request would meet."""
    visit = _visit(method, url, lines, ip)
    engine = Engine(load(path))
    engine.identify(visit, visit.address in engine.trusted)
    policy, terms = engine.route(visit)

    facts = {
        "request": f"{visit.method} {visit.path} on host {visit.host}",
        "read as": normalise(visit.path) or "/",
        "address": visit.address.subject,
        "client": _client(engine, visit),
        "tier": visit.client.tier if visit.client else terms.tier,
        "route": _route(engine, policy),
        "outcome": _outcome(visit, policy),
    }
    if facts["read as"] == visit.path:
        del facts["read as"]
    click.echo("\n".join(f"{name:8} {fact}" for name, fact in facts.items()) + "\n")

    met = zip(terms.limits, terms.plan.charges, terms.subjects(visit), strict=True)
    rows = [
        [
            rule.limit + " (shadow)" * rule.shadow,
            display(subject),
            limit.numbers(terms.tier),
            f"{cost}, then {limit.cost_from}" if limit.cost_from else str(cost),
        ]
        for limit, (rule, cost), subject in met
    ]
    if rows:
        print_table(["meets limit", "subject", "allowance", "cost"], rows)
    else:
        click.echo("It meets no limit.")
    reasons = engine.reasons(visit)
    names = {rule.limit for rule, _ in terms.plan.charges}
    others = [
        [name, _why_not(limit, reasons[name], policy)]
        for name, limit in engine.settings.limits.items()
        if name not in names
    ]
    if others:
        click.echo()
        print_table(["not limit", "because"], others)


def _visit(method: str, url: str, lines: tuple[str, ...], ip: str) -> Visit:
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
    return Visit(method.upper(), target, headers.get("Host", host), headers, address)


def _client(engine: Engine, visit: Visit) -> str:
    if visit.client:
        return visit.client.name
    if visit.unconfirmed:
        return "unknown offline: keys.lookup or the JWKS would be asked. Shown as if it had no key"
    if (tokens := engine.keyring.tokens) and (reasons := ", ".join(tokens.rejections.unlogged)):
        return f"none: its token is rejected ({reasons}), so limits per client count its address"
    return "none: no valid key, so limits per client count its address"


def _route(engine: Engine, policy: Policy) -> str:
    if policy.route is None:
        return "none"
    return f"routes[{policy.route}]: {engine.settings.routes[policy.route]}"


def _outcome(visit: Visit, policy: Policy) -> str:
    if objection := visit.objection:
        return f"{objection.status} {objection.error}: {objection.message}"
    if policy.reads_usage:
        return "answered by the gateway with the client's allowances"
    stripped = f", without {policy.strip_prefix}" if policy.strip_prefix else ""
    return f"forwarded to upstream {policy.upstream}{stripped}, if the limits allow"


def _why_not(limit: Limit, reason: str, policy: Policy) -> str:
    if reason == "match":
        return "it matches only " + " or ".join(map(str, limit.match or ()))
    if reason == "unless":
        return "its `unless` holds: " + " or ".join(map(str, limit.unless))
    if reason == "tiers":
        return f"tier {policy.terms.tier} is unlimited"
    return "the route is exempt" if policy.exempt else "such a request meets only limits per ip"
