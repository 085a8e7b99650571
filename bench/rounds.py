"""Trials taken in turns, so that a change in the machine's speed falls on all alike."""

from collections.abc import Callable, Mapping
from statistics import median

from bench import host
from bench.table import Figures, Rows

Trial = Callable[[], Figures]

_STEAL_TOLERATED = 0.02


class Worst(float):
    """A figure that bounds something, so its highest over the rounds counts, not its median."""


def in_turns(trials: Mapping[str, Trial], rounds: int) -> Rows:
    kept: list[Rows] = []
    spare = rounds
    while len(kept) < rounds:
        results, stolen = _round(trials, backwards=len(kept) % 2 == 1)
        if stolen <= _STEAL_TOLERATED:
            kept.append(results)
        elif spare:
            spare -= 1
        else:
            print(f"> The host took {stolen:.0%} of the CPU in a round of the next table.\n")
            kept.append(results)
    return {
        name: {column: _sum_up([rows[name][column] for rows in kept]) for column in kept[0][name]}
        for name in trials
    }


def _round(trials: Mapping[str, Trial], backwards: bool) -> tuple[Rows, float]:
    """Each trial's figures, and the largest share of the CPU that the host stole from any."""
    results, stolen = {}, 0.0
    cores = (*host.LOAD_CORES, host.PROXY_CORE)
    for name in reversed(list(trials)) if backwards else trials:
        before = host.ticks(*cores)
        try:
            results[name] = trials[name]()
        except host.Failure as failure:
            raise host.Failure(f"{name}: {failure}") from None
        stolen = max(stolen, host.ticks(*cores).stolen_since(before))
    return results, stolen


def _sum_up(values: list[float]) -> float:
    return max(values) if isinstance(values[0], Worst) else median(values)
