"""From results to results.json, which keeps them all, and to the chart and the main tables of docs/benchmarks.md."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from benchmarks import interchange_growth, stores, targets
from benchmarks.data import ALL
from benchmarks.python_path import RELEASE
from benchmarks.shuffling import FIRST_BATCH, QUALITY
from benchmarks.suites import OURS, UNCOMPRESSED
from benchmarks.tensorflow_format import INFLATING, OWN_FILES

ROOT = Path(__file__).parents[1]
_MARKER = "<!-- The rest of this page is written by python -m benchmarks. -->\n"
# Comparisons with these guide work on the library, and tell a user little.
_UNPUBLISHED = {RELEASE, INFLATING, OWN_FILES, UNCOMPRESSED}
_OUR_FIGURES = {
    "write": ("Write", 1e3),
    "scan": ("Scan", 1e3),
    "take": ("Take", 1e3),
    "snap[i]": ("`snap[i]`", 1e3),
    "element read": ("Element read", 1e3),
    "size in bytes": ("Size, MB", 1e6),
}

Results = dict[str, Any]
Rows = Mapping[str, Mapping[str, float]]


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.1f}" if value >= 10 else f"{value:.2f}"


def _table(rows: Rows, caption: str = "") -> Iterator[str]:
    """A column for each key that any row has, beginning with the workloads. Nothing, if no row has a figure."""
    found = dict.fromkeys(key for cells in rows.values() for key in cells)
    keys = [*(name for name in ALL if name in found), *(key for key in found if key not in ALL)]
    lines = [["", *keys], ["---", *["---:"] * len(keys)]]
    for title, cells in rows.items():
        if cells:
            lines.append([title, *(_number(cells[key]) if key in cells else "" for key in keys)])
    if keys:
        yield caption + "\n\n" * bool(caption) + "".join(f"| {' | '.join(line)} |\n" for line in lines)


def _transposed(rows: Rows) -> Rows:
    columns: dict[str, dict[str, float]] = {}
    for title, cells in rows.items():
        for key, value in cells.items():
            columns.setdefault(key, {})[title] = value
    return columns


def _ratios(results: Results, ratios: list[targets.Ratio]) -> Rows:
    return {ratio.title: ratio.cells(results) for ratio in ratios if not {ratio.above, ratio.below} & _UNPUBLISHED}


def _formats(results: Results) -> Iterator[str]:
    yield from _table(_ratios(results, targets.BESIDE_PEERS))
    ours = {
        title: {name: cells[OURS] / unit for name, cells in results.get(measure, {}).items()}
        for measure, (title, unit) in _OUR_FIGURES.items()
    }
    yield from _table(ours, "These are our own figures, with speeds in thousands of elements a second.")
    yield from _table(_transposed(_ratios(results, targets.OTHER_COLUMNS)), "These are other kinds of column.")


def _preparing(results: Results) -> Iterator[str]:
    """Suites with data of their own get a table of their own."""
    rows = _ratios(results, targets.IN_AND_OUT)
    usual = {title: cells for title, cells in rows.items() if set(cells) & set(ALL)}
    yield from _table(usual)
    yield from _table({title: cells for title, cells in rows.items() if title not in usual})


def _stores(results: Results) -> Iterator[str]:
    yield from _table(_ratios(results, targets.FROM_A_STORE))
    costs = {
        name: {title: value for title, value, _ in targets.store_costs(figures)}
        for name, figures in results.get(stores.COSTS, {}).items()
    }
    yield from _table(_transposed(costs), "For these costs, lower is better.")


def _ourselves(results: Results) -> Iterator[str]:
    yield from _table(_ratios(results, targets.BESIDE_OURSELVES))
    costs = {title: {"ratio": value} for title, value, _ in targets.history_costs(results)}
    yield from _table(costs, "For these costs of revisions, lower is better.")


def _scale(results: Results) -> Iterator[str]:
    growth = {
        action: {f"{size}, s": value for size, value in seconds.items()}
        | {f"{size}, MiB": results["growth in peak MiB"][action][size] for size in seconds}
        for action, seconds in results.get("growth in seconds", {}).items()
    }
    yield from _table(growth, "These are the time and the peak memory of a fresh process that streams embeddings.")
    if peaks := results.get(interchange_growth.MEASURE, {}).values():
        large = [peak[interchange_growth.LARGE] for peak in peaks]
        most = max(peak[interchange_growth.LARGE] / peak[interchange_growth.SMALL] for peak in peaks)
        yield (
            f"Conversions and exports of {interchange_growth.LARGE} peak at {min(large):.0f} to {max(large):.0f} MiB, "
            f"which is at most {most:.2f} times their peak with a tenth as many.\n"
        )
    caption = "This is the cost of opening a snapshot and taking one rank's first shuffled batch. Its shards are links."
    yield from _table(_transposed(results.get(FIRST_BATCH, {})), caption)


def tables(report: dict[str, Any]) -> str:
    machine, results = report["machine"], report["results"]
    packages = ", ".join(f"{name} {version}" for name, version in machine["packages"].items())
    sorted_data = "This is one epoch of 1 GB that is sorted into 1,000 classes, in batches of 256, as from a store."
    sections = {
        "Beside other formats": _formats(results),
        "Beside other loaders": _table(_ratios(results, targets.BESIDE_LOADERS)),
        "Object stores": _stores(results),
        "Importing, preparing and exporting": _preparing(results),
        "Beside TensorFlow, in its format": _table(_ratios(results, targets.BESIDE_TENSORFLOW)),
        "Views and revisions": _ourselves(results),
        "Windows of recordings": _table(_ratios(results, targets.BESIDE_H5PY)),
        "Shuffle quality": _table(results.get(QUALITY, {}), sorted_data),
        "Large data": _scale(results),
    }
    parts = [
        f"These are medians of {report['repeats']} runs on {machine['date']}, with {machine['cores']} cores of "
        f"{machine['processor']} and Python {machine['python']}.\nThe packages were {packages}.\n"
    ]
    for heading, section in sections.items():
        if content := list(section):
            parts += [f"### {heading}\n", *content]
    return "\n".join(parts)


def publish(report: dict[str, Any], root: Path = ROOT) -> None:
    """Measures and workloads that this run left out keep their recorded results."""
    from benchmarks import chart

    file, page = root / "benchmarks/results.json", root / "docs/benchmarks.md"
    if file.exists():
        results = json.loads(file.read_text())["results"]
        for measure, cells in report["results"].items():
            results.setdefault(measure, {}).update(cells)
        report = report | {"results": results}
    file.write_text(json.dumps(report, indent=1) + "\n")
    page.write_text(page.read_text().partition(_MARKER)[0] + _MARKER + "\n" + tables(report))
    if {*chart.PANELS, stores.PASSES} <= set(report["results"]):
        chart.draw(report["results"], root / "docs/benchmarks.png")
