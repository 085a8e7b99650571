"""The charts in docs/."""

from collections import Counter
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

_DOCS = Path(__file__).parent.parent / "docs"
_OURS, _OTHERS = "#2563eb", "#b4bcc8"
_BIN_MS = 250


def throughput(rates: dict[str, float], shared: set[str]) -> None:
    """`shared` names the proxies that keep their limits in Redis."""
    groups = {
        "Limits shared through Redis": [name for name in rates if name in shared],
        "Limits in one process": [name for name in rates if name not in shared],
    }
    figure = Figure(figsize=(8, 4), layout="constrained")
    panels = figure.subplots(2, sharex=True, height_ratios=[*map(len, groups.values())])
    for axes, (title, names) in zip(panels, groups.items(), strict=True):
        names.sort(key=rates.__getitem__)
        colours = [_OURS if name.startswith("gateway") else _OTHERS for name in names]
        bars = axes.barh(names, [rates[name] for name in names], height=0.7, color=colours)
        axes.bar_label(bars, fmt="{:,.0f}", padding=4)
        axes.set_title(title, loc="left", fontsize=11, fontweight="bold")
        axes.spines[:].set_visible(False)
        axes.tick_params(length=0)
        axes.set_xticks([])
        axes.margins(x=0.12)
    panels[-1].set_xlabel("Allowed requests a second on one core: three limits, realistic heads")
    _save(figure, "throughput.png")


def queue(sent: list[int], arrived: list[int], rate: int) -> None:
    figure = Figure(figsize=(8, 3.4), layout="constrained")
    axes: Axes = figure.subplots()
    start = arrived[0] - 2 * _BIN_MS
    bins = range((arrived[-1] - start) // _BIN_MS + 3)
    edges = [index * _BIN_MS / 1000 for index in (*bins, len(bins))]

    def per_second(times: list[int]) -> list[float]:
        counts = Counter((time - start) // _BIN_MS for time in times)
        return [counts[index] * 1000 / _BIN_MS for index in bins]

    axes.stairs(per_second(sent), edges, fill=True, color=_OTHERS, label="Sent to the gateway")
    axes.stairs(per_second(arrived), edges, color=_OURS, linewidth=2.5, label="Seen by the origin")
    axes.set_title(f'queue = {{ rate = "{rate}/s" }}', loc="left", family="monospace")
    axes.set(xlabel="Seconds", ylabel="Requests a second", xlim=(0, edges[-1]))
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper right", ncols=2, frameon=False)
    _save(figure, "queue.png")


def capacity(shares: dict[str, dict[str, float]], ours: str) -> None:
    """By upstream, and then by what stands in front of it."""
    figure = Figure(figsize=(8, 3.8), layout="constrained")
    panels = figure.subplots(2, 3, sharex=True, sharey=True)
    for axes, (title, row) in zip(panels.flat, shares.items(), strict=True):
        colours = [_OURS if name == ours else _OTHERS for name in row]
        bars = axes.barh(list(row), list(row.values()), height=0.7, color=colours)
        axes.bar_label(bars, fmt="{:.2f}", padding=3, fontsize=9)
        axes.set_title(title, loc="left", fontsize=9, fontweight="bold")
        axes.spines[:].set_visible(False)
        axes.tick_params(length=0)
        axes.set(xticks=[], xlim=(0, 1.25))
    panels[0][0].invert_yaxis()
    figure.supxlabel("The share of the possible work that was answered within 2 s", fontsize=10)
    _save(figure, "capacity.png")


def _save(figure: Figure, name: str) -> None:
    _DOCS.mkdir(exist_ok=True)
    figure.savefig(_DOCS / name, dpi=150)
