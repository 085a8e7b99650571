"""Reads a verified token's claims."""

from collections.abc import Container, Iterable

from gateway.config.limits import DEFAULT_TIER
from gateway.identity.provider import as_name
from gateway.subjects import claim_subject


def find_claim(claims: object, name: str) -> object:
    """By its whole name, or else as a dotted path. Each step's name may hold dots, as URLs do."""
    if not isinstance(claims, dict):
        return None
    if name in claims:
        return claims[name]
    for step, inner in claims.items():
        if name.startswith(f"{step}."):
            found = find_claim(inner, name.removeprefix(f"{step}."))
            if found is not None:
                return found
    return None


def pick_claims(claims: object, names: Iterable[str]) -> dict[str, str]:
    """Those that are text or numbers, as subjects."""
    found = ((name, find_claim(claims, name)) for name in names)
    return {
        name: claim_subject(name, str(value))
        for name, value in found
        if isinstance(value, str | int | float) and value != ""
    }


def tier_from(claim: object, known_tiers: Container[str]) -> str:
    """A list, such as one of roles, gives its first item that is a known tier."""
    if isinstance(claim, list):
        claim = next((name for name in map(as_name, claim) if name and name in known_tiers), None)
    return as_name(claim) or DEFAULT_TIER
