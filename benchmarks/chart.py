"""The README's chart: what a format is chosen by, on a disk and in an object store, beside the strongest peers."""

from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib import pyplot
from matplotlib.patches import Patch

from benchmarks import stores
from benchmarks.data import FLAT
from benchmarks.suites import OURS

PANELS = {
    "write": ("Write", ["Arrow", "Vortex"]),
    "scan": ("Scan in batches", ["Arrow", "Vortex"]),
    "take": ("Take 256 at random", ["ArrayRecord", "Vortex"]),
    "size in bytes": ("Size: theirs over ours", ["Arrow", "Vortex"]),
}
_FROM_A_STORE = {
    "scan": (stores.PASSES, stores.SCAN),
    "take": (stores.TAKES, OURS),
    "shuffled epoch,\nbeside its scan": (stores.PASSES, stores.EPOCH),
}
_COLOURS = {"Arrow": "#0072b2", "Vortex": "#e69f00", "ArrayRecord": "#009e73", "Lance": "#cc79a7"}
_BAR = 0.4


def _panel(axes: Any, title: str, labels: list[str], ratios: dict[str, list[float]]) -> None:
    """`ratios` has one for each label, by peer."""
    # Bars start at parity, on a scale of doublings, so that a win and a loss of the same factor are as long.
    doublings = np.log2(list(ratios.values()))
    for number, (peer, lengths) in enumerate(zip(ratios, doublings, strict=True)):
        places = np.arange(len(labels)) + (number - (len(ratios) - 1) / 2) * _BAR
        bars = axes.barh(places, lengths, _BAR, color=_COLOURS[peer])
        axes.bar_label(bars, [f"{2**length:.2f}×" for length in lengths], padding=3, fontsize=10)
    low, high = min(doublings.min(), -0.5), max(doublings.max(), 1)
    margin = 0.28 * (high - low)
    axes.axvline(0, color="#333333", linewidth=1)
    axes.set(xticks=[], xlim=(low - margin, high + margin), ylim=(len(labels) - 0.5, -0.5))
    axes.set_yticks(range(len(labels)), labels, fontsize=11)
    axes.set_title(title, fontsize=13, loc="left", fontweight="bold")
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)


def draw(results: dict[str, Any], file: Path) -> None:
    matplotlib.use("agg")
    figure, grid = pyplot.subplots(3, 2, figsize=(8.5, 7.8), height_ratios=[5, 5, 3], layout="constrained")
    figure.get_layout_engine().set(h_pad=0.08, w_pad=0.1)
    for axes, (measure, (title, peers)) in zip(grid[:2].flat, PANELS.items(), strict=True):
        cells, power = [results[measure][name] for name in FLAT], -1 if measure.startswith("size") else 1
        _panel(axes, title, FLAT, {peer: [(of[OURS] / of[peer]) ** power for of in cells] for peer in peers})
    for axes, name in zip(grid[2], stores.COUNTS, strict=True):
        cells = [(results[measure][name], ours) for measure, ours in _FROM_A_STORE.values()]
        ratios = {stores.LANCE: [of[ours] / of[stores.LANCE] for of, ours in cells]}
        _panel(axes, f"Object store: {name}", list(_FROM_A_STORE), ratios)
    figure.suptitle(
        "snapshot_io as a multiple of each peer, on two cores. Right of the line, it is ahead.", fontsize=12
    )
    keys = [Patch(color=colour, label=f"beside {peer}") for peer, colour in _COLOURS.items()]
    figure.legend(handles=keys, loc="outside lower center", ncols=len(keys), frameon=False, fontsize=11)
    figure.savefig(file, dpi=150)
