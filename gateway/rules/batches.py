"""What follows for a batch from what follows for each of its items."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

from gateway.http.batch import MAX_DIFFERENT, MAX_TEXT, Item
from gateway.http.errors import ErrorReply
from gateway.http.letters import CUT, LONGEST
from gateway.rules.limit_set import LimitSet, Uses
from gateway.rules.patterns import MOST_SEARCHED, Patterns
from gateway.rules.routes import BodyReader, RouteMatch
from gateway.rules.sources import OfItem

TOO_VARIED = ErrorReply(
    413,
    "body_too_large",
    f"the batch has over {MAX_DIFFERENT} different items, or they are too long; send it in parts",
)

# An item, how many of the batch are like it, and what it would meet by itself.
Matched = list[tuple[Item, int, RouteMatch]]


def most_text(tested: Iterable[Patterns]) -> int:
    """Less where many patterns search each value, but never less than one request may have."""
    searching = max((each.searching for each in tested), default=0)
    return min(MAX_TEXT, max(MOST_SEARCHED // (searching or 1), LONGEST + len(CUT)))


def highest_costs(matched: Matched) -> dict[str, int]:
    """Of each limit that any item meets."""
    costs: dict[str, int] = {}
    if not all(match.exempt for _, _, match in matched):
        for limits in {match.limits for _, _, match in matched}:
            for each in limits.met:
                costs[each.rule.limit] = max(each.cost, costs.get(each.rule.limit, 0))
    return costs


def combine(matched: Matched, limits: LimitSet, readers: Mapping[str, BodyReader]) -> RouteMatch:
    """`limits` are all that the items meet. Those that are not `readers` see one request."""
    item, _, first = matched[0]
    matches = [match for _, _, match in matched]
    uses: dict[str, Uses] = {
        name: []
        for name in (each.rule.limit for each in limits.met)
        if name in readers and not readers[name].sources.isdisjoint(item)
    }
    for each_item, count, match in matched:
        for each in match.limits.met:
            if each.rule.limit in uses:
                uses[each.rule.limit].append((each_item, count * each.cost))
    return replace(
        first,
        limits=limits.for_batch(uses) if uses else limits,
        error=next((match.error for match in matches if match.error), None),
        exempt=all(match.exempt for match in matches),
        requires_key=any(match.requires_key for match in matches),
        max_body=min((m.max_body for m in matches if m.max_body is not None), default=None),
        rank=max(match.rank for match in matches),
        has_priority=all(match.has_priority for match in matches),
        sticky=first.sticky and OfItem(first.sticky, item),
        reads_body=True,
        plain=False,
    )
