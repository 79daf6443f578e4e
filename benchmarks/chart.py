"""The README's chart: every contender, on every workload."""

from pathlib import Path
from typing import Any

import matplotlib
from matplotlib import pyplot

from benchmarks.data import NAMES
from benchmarks.suites import ONE_THREAD, OURS, UNCOMPRESSED

_PANELS = ("write", "batched read", "element read", "random read", "size in bytes")
_COLOURS = {OURS: "#1f6fd0", UNCOMPRESSED: "#8fbcf0", "bare zstd": "#dddddd"}
_LABELS = {
    UNCOMPRESSED: f"{OURS} (uncompressed)",
    "Lance": "Lance (light encodings)",
    **{name: f"{name} (uncompressed)" for name in ("LitData", "granular", "WebDataset")},
}


def _short(value: float) -> str:
    for size, suffix in ((1e6, "M"), (1e3, "k")):
        if value >= 0.9995 * size:
            return f"{value / size:.3g}{suffix}"
    return f"{value:.3g}"


def draw(results: dict[str, Any], file: Path) -> None:
    matplotlib.use("agg")
    fields = {measure: [who for who in results[measure]["rows"] if who != ONE_THREAD] for measure in _PANELS}
    heights = [len(field) + 1 for field in fields.values()]
    figure, grid = pyplot.subplots(
        len(_PANELS), len(NAMES), figsize=(11, 9.5), height_ratios=heights, sharey="row", layout="constrained"
    )
    for panels, (measure, field) in zip(grid, fields.items(), strict=True):
        is_size = measure.startswith("size")
        for axes, workload in zip(panels, NAMES, strict=True):
            values = [results[measure][workload][who] for who in field]
            labels = [_LABELS.get(who, who) for who in field]
            bars = axes.barh(labels, values, color=[_COLOURS.get(who, "#999999") for who in field], height=0.75)
            axes.bar_label(bars, [_short(value) + "B" * is_size for value in values], padding=2, fontsize=8)
            axes.set(xticks=[], xlim=(0, 1.25 * max(values)), ylim=(len(field) - 0.5, -0.5))
            axes.set_title(f"{'size' if is_size else measure}: {workload}", fontsize=9, loc="left", fontweight="bold")
            axes.tick_params(length=0, labelsize=8)
            axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.suptitle("Elements a second on two cores (longer is better), and size (shorter is better)", fontsize=11)
    figure.savefig(file, dpi=110)
