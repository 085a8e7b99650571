"""Trials taken in turns, so that a change in the machine's speed falls on all alike."""

from collections.abc import Callable, Mapping
from statistics import median

from bench import host
from bench.table import Figures, Rows

Trial = Callable[[], Figures]

_STEAL_TOLERATED = 0.02
_ATTEMPTS = 8


class Worst(float):
    """A figure that bounds something, so its highest over the rounds counts, not its median."""


def in_turns(trials: Mapping[str, Trial], rounds: int) -> Rows:
    kept: list[Rows] = []
    for number in range(rounds):
        names = reversed(list(trials)) if number % 2 else trials
        kept.append({name: _undisturbed(name, trials[name]) for name in names})
    return {
        name: {column: _sum_up([rows[name][column] for rows in kept]) for column in kept[0][name]}
        for name in trials
    }


def _undisturbed(name: str, trial: Trial) -> Figures:
    """A run from which the host stole CPU is discarded and repeated."""
    cores, runs = (*host.LOAD_CORES, host.PROXY_CORE), []
    for _ in range(_ATTEMPTS):
        before = host.ticks(*cores)
        try:
            figures = trial()
        except host.Failure as failure:
            raise host.Failure(f"{name}: {failure}") from None
        stolen = host.ticks(*cores).stolen_since(before)
        if stolen <= _STEAL_TOLERATED:
            return figures
        runs.append((stolen, figures))
    stolen, figures = min(runs, key=lambda run: run[0])
    print(f"> The host took {stolen:.0%} of the CPU from a run of {name}.\n")
    return figures


def _sum_up(values: list[float]) -> float:
    return max(values) if isinstance(values[0], Worst) else median(values)
