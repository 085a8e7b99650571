"""Turns a provider's usage into tokens by kind, for each model that did some of the work."""

from typing import Any, NamedTuple

from gateway.metering import shapes

MAX_ITERATIONS = 256
_MAX_ENTRIES = 32  # of any other list
_MAX_DEPTH = 4
_MAX_COUNTS = 128  # so many have unknown names among them, and are reported as unpriced


class Tokens(NamedTuple):
    """No token is in two of these."""

    input: int = 0
    output: int = 0
    cached_input: int = 0
    cache_write: int = 0
    cache_write_1h: int = 0
    audio_input: int = 0
    audio_output: int = 0


def all_output(tokens: Tokens) -> int:
    return tokens.output + tokens.audio_output


def all_input(tokens: Tokens) -> int:
    return sum(tokens) - all_output(tokens)


class Part(NamedTuple):
    """What one model did for a call."""

    model: str  # empty if the response does not say
    tokens: Tokens
    searches: int = 0


class Usage(NamedTuple):
    parts: list[Part]
    unpriced: list[str]  # the names of what it reports, and no price can stand for
    estimated: bool = False
    ended_early: bool = False  # which is why it is estimated; otherwise the provider left it out


def total(usage: Usage) -> Tokens:
    if len(usage.parts) == 1:
        return usage.parts[0].tokens
    kinds = zip(*[part.tokens for part in usage.parts], strict=True)
    return Tokens(*[sum(counts) for counts in kinds])


def _index() -> dict[str, list[tuple[str, str]]]:
    index: dict[str, list[tuple[str, str]]] = {}
    for shape, figures in shapes.SHAPES.items():
        for figure, names in figures.items():
            for name in names:
                index.setdefault(name, []).append((shape, figure))
    return index


_ADDS_TO = _index()  # for each field, the shapes' figures that it is part of


def _is_count(value: Any) -> bool:
    return type(value) in (int, float) and 0 <= value < 2**63


def has_counts(fields: dict[str, Any]) -> bool:
    return any(name in _ADDS_TO and _is_count(value) for name, value in fields.items())


def usage_of(fields: dict[str, Any], model: str) -> Usage:
    unpriced: list[str] = []
    whole = _part(fields, model, unpriced)
    listed = fields.get("iterations")
    if not isinstance(listed, list):
        return Usage([whole], unpriced)
    if len(listed) > MAX_ITERATIONS:
        unpriced.append("iterations")
    # Anthropic's own counts leave out compactions, advisors, and the models that declined.
    steps = [step for step in listed[:MAX_ITERATIONS] if isinstance(step, dict)]
    if any(step.get("type") == "fallback_message" for step in steps):
        whole, model = Part(model, Tokens(), whole.searches), ""
    else:
        steps = [step for step in steps if step.get("type") != "message"]
    others = [_part(step, model_in(step) or model, unpriced) for step in steps]
    return Usage([whole, *others], unpriced)


def model_in(holder: dict[str, Any]) -> str:
    for name in shapes.MODEL_NAMES:
        if isinstance(model := holder.get(name), str):
            return model
    return ""


def _part(fields: dict[str, Any], model: str, unpriced: list[str]) -> Part:
    """Adds to `unpriced`."""
    counts: dict[str, int] = {}
    _flatten(fields, "", counts, _MAX_DEPTH)
    sums: dict[tuple[str, str], int] = {}
    figures: dict[str, int] = {}
    for name, count in counts.items():
        if name in _ADDS_TO:
            for place in _ADDS_TO[name]:
                sums[place] = so_far = sums.get(place, 0) + count
                figures[place[1]] = max(so_far, figures.get(place[1], 0))
        elif not shapes.NO_EXTRA_COST.fullmatch(name):
            unpriced.append(name)
    for name in shapes.SERVICE_FIELDS:
        service = fields.get(name)
        if isinstance(service, str) and not shapes.USUAL_SERVICE.fullmatch(service.lower()):
            unpriced.append(f"{name}={service}")
    return Part(model, _tokens(figures), figures.get("searches", 0))


def _flatten(fields: dict[str, Any], prefix: str, counts: dict[str, int], depth: int) -> None:
    """Puts each count above zero in `counts`, under its path."""
    for name, value in fields.items():
        if not value or len(counts) > _MAX_COUNTS:
            continue
        if _is_count(value):
            counts[prefix + name] = int(value)
        elif isinstance(value, dict) and depth:
            _flatten(value, f"{prefix}{name}.", counts, depth - 1)
        elif isinstance(value, list) and name != "iterations":
            for entry in value[:_MAX_ENTRIES]:
                if isinstance(entry, dict) and _is_count(
                    count := _first(entry, shapes.ENTRY_COUNTS)
                ):
                    path = f"{prefix}{name}.{str(_first(entry, shapes.ENTRY_NAMES)).lower()}"
                    counts[path] = counts.get(path, 0) + int(count)


def _first(entry: dict[str, Any], names: tuple[str, ...]) -> Any:
    return next((entry[name] for name in names if entry.get(name)), None)


def _tokens(figures: dict[str, int]) -> Tokens:
    given, made = figures.get("input", 0), figures.get("output", 0)
    # Some count reasoning in the total alone, and some give nothing but a total.
    if (both := figures.get("total", 0)) > given + made:
        given, made = (given, both - given) if given else (both - made, made)
    read = min(given, figures.get("cached_input", 0))
    written = min(given - read, figures.get("cache_write", 0))
    for_an_hour = min(written, figures.get("cache_write_1h", 0))
    heard = min(given - read - written, figures.get("audio_input", 0))
    spoken = min(made, figures.get("audio_output", 0))
    text = given - read - written - heard
    return Tokens(text, made - spoken, read, written - for_an_hour, for_an_hour, heard, spoken)
