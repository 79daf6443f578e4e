"""The README's chart: the four things that a format is chosen by, beside the strongest peers at each."""

from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib import pyplot
from matplotlib.patches import Patch

from benchmarks.data import FLAT
from benchmarks.suites import OURS

PANELS = {
    "write": ("Write", ["Arrow", "Vortex"]),
    "scan": ("Scan in batches", ["Arrow", "Vortex"]),
    "take": ("Take 256 at random", ["ArrayRecord", "Vortex"]),
    "size in bytes": ("Size: theirs over ours", ["Arrow", "Vortex"]),
}
_COLOURS = {"Arrow": "#0072b2", "Vortex": "#e69f00", "ArrayRecord": "#009e73"}
_BAR = 0.4


def _panel(axes: Any, measure: str, cells: dict[str, dict[str, float]]) -> None:
    title, peers = PANELS[measure]
    power = -1 if measure.startswith("size") else 1
    # Bars start at parity, on a scale of doublings, so that a win and a loss of the same factor are as long.
    doublings = np.array([[power * np.log2(cells[name][OURS] / cells[name][peer]) for name in FLAT] for peer in peers])
    for number, (peer, lengths) in enumerate(zip(peers, doublings, strict=True)):
        bars = axes.barh(np.arange(len(FLAT)) + (number - 0.5) * _BAR, lengths, _BAR, color=_COLOURS[peer])
        axes.bar_label(bars, [f"{2**length:.2f}×" for length in lengths], padding=3, fontsize=10)
    low, high = min(doublings.min(), -0.5), max(doublings.max(), 1)
    margin = 0.28 * (high - low)
    axes.axvline(0, color="#333333", linewidth=1)
    axes.set(xticks=[], xlim=(low - margin, high + margin), ylim=(len(FLAT) - 0.5, -0.5))
    axes.set_yticks(range(len(FLAT)), FLAT, fontsize=11)
    axes.set_title(title, fontsize=13, loc="left", fontweight="bold")
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)


def draw(results: dict[str, Any], file: Path) -> None:
    matplotlib.use("agg")
    figure, grid = pyplot.subplots(2, 2, figsize=(8.5, 6), layout="constrained")
    figure.get_layout_engine().set(h_pad=0.08, w_pad=0.1)
    for axes, measure in zip(grid.flat, PANELS, strict=True):
        _panel(axes, measure, results[measure])
    figure.suptitle(
        "snapshot_io as a multiple of each peer, on two cores. Right of the line, it is ahead.", fontsize=12
    )
    keys = [Patch(color=colour, label=f"beside {peer}") for peer, colour in _COLOURS.items()]
    figure.legend(handles=keys, loc="outside lower center", ncols=len(keys), frameon=False, fontsize=11)
    figure.savefig(file, dpi=150)
