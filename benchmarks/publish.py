"""From results to results.json, the tables of docs/benchmarks.md and the chart."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks import interchange_growth, stores, targets
from benchmarks.data import ALL
from benchmarks.shuffling import FIRST_BATCH, QUALITY
from benchmarks.suites import OURS

ROOT = Path(__file__).parents[1]
_MARKER = "<!-- The rest of this page is written by python -m benchmarks. -->\n"
_BY_CONTENDER = ("write", "scan", "take", "snap[i]", "element read", "size in bytes", "write on disk", "scan from disk")

Results = dict[str, Any]


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.1f}" if value >= 10 else f"{value:.2f}"


def _bold_if(misses: bool, value: float) -> str:
    return f"**{_number(value)}**" if misses else _number(value)


def _table(head: list[str], rows: list[list[str]]) -> str:
    lines = [head, ["---", *["---:"] * (len(head) - 1)], *rows]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def _ratios(results: Results, heading: str, ratios: list[targets.Ratio]) -> Iterator[str]:
    measured = [(ratio, cells) for ratio in ratios if (cells := ratio.cells(results))]
    keys, rows = [key for key in [*ALL, targets.MEAN] if any(key in cells for _, cells in measured)], []
    for ratio, cells in measured:
        shown = {key: _bold_if(value < ratio.targets.get(key, 0), value) for key, value in cells.items()}
        shown |= {key: f"{shown[key]} ({target:g})" for key, target in ratio.targets.items() if key in shown}
        rows.append([ratio.title, *(shown.get(key, "") for key in keys)])
    if rows:
        yield f"### {heading}\n"
        yield _table(["ratio (target)", *keys], rows)


def _stores(results: Results) -> Iterator[str]:
    yield from _ratios(results, "Object stores", targets.FROM_A_STORE)
    if not (costs := results.get(stores.COSTS)):
        return
    names, rows = [name for name in ALL if name in costs], {}
    for name in names:
        for title, value, most in targets.store_costs(costs[name]):
            shown = _number(value) if most is None else f"{_bold_if(value > most, value)} ({most:g})"
            rows.setdefault(title, [title]).append(shown)
    yield _table(["cost (the most allowed)", *names], list(rows.values()))
    rates = [results[stores.PASSES][name] for name in names]
    rows = [[who, *(_number(each[who] / 1e3) for each in rates)] for who in rates[0]]
    yield _table(["thousands of elements a second", *names], rows)


def _history(results: Results) -> Iterator[str]:
    costs = targets.history_costs(results)
    if rows := [[title, f"{_bold_if(value > most, value)} ({most:g})"] for title, value, most in costs]:
        yield "### The costs of revisions\n"
        yield _table(["cost", "ratio (the most allowed)"], rows)


def _columns(results: Results) -> Iterator[str]:
    if "column scan" in results:
        cells = [ratio.cells(results) for ratio in targets.OTHER_COLUMNS]
        rows = [[name, *(_number(each[name]) for each in cells)] for name in cells[0]]
        yield "### Other columns\n"
        yield _table(["column", *(ratio.title for ratio in targets.OTHER_COLUMNS)], rows)


def _gil(results: Results) -> Iterator[str]:
    if shares := results.get("share of a scan with the GIL"):
        yield "### The GIL\n\nThe part of a scan that holds the GIL runs on one core, however many there are.\n"
        yield _table(["", *shares], [["share of CPU time", *(f"{cell[OURS]:.0%}" for cell in shares.values())]])


def _contenders(results: Results) -> Iterator[str]:
    measures = [measure for measure in _BY_CONTENDER if measure in results]
    if measures:
        yield "### Every contender\n\nThousands of elements a second, and sizes in MB.\n"
    for measure in measures:
        cells, unit = results[measure], 1e6 if measure.startswith("size") else 1e3
        field = dict.fromkeys(who for cell in cells.values() for who in cell)
        rows = [[who, *(_number(cell[who] / unit) if who in cell else "" for cell in cells.values())] for who in field]
        yield _table([measure.removesuffix(" in bytes").replace("snap[i]", "`snap[i]`"), *cells], rows)


def _growth(results: Results) -> Iterator[str]:
    rows = []
    for action, seconds in results.get("growth in seconds", {}).items():
        peak = results["growth in peak MiB"][action]
        above = [peak[size] - peak["import numpy"] for size in seconds]
        growth = peak["3 GB"] / peak["0.3 GB"]
        memory = [_bold_if(each >= targets.PEAK_MIB, each) for each in above]
        rows.append([action, *map(_number, seconds.values()), *memory, _bold_if(growth >= targets.PEAK_GROWTH, growth)])
    if rows:
        yield (
            "### Ten times the size\n\nEmbeddings, streamed in a fresh process. Memory is the peak above "
            f"`import numpy`, with a target of under {targets.PEAK_MIB} MiB.\n"
        )
        last = f"ratio of whole peaks (< {targets.PEAK_GROWTH})"
        yield _table(["", "0.3 GB, s", "3 GB, s", "0.3 GB, MiB", "3 GB, MiB", last], rows)


def _interchange_growth(results: Results) -> Iterator[str]:
    sizes, rows = [interchange_growth.SMALL, interchange_growth.LARGE], []
    for action, peak in results.get(interchange_growth.MEASURE, {}).items():
        small, large = (peak[size] for size in sizes)
        rows.append(
            [action, _number(small), _number(large), _bold_if(large / small >= targets.PEAK_GROWTH, large / small)]
        )
    if rows:
        yield "### Imports and exports at ten times the size\n"
        yield "Numbered words with their text. Each figure is the peak memory of a fresh process, in MiB.\n"
        yield _table(["", *sizes, f"ratio (< {targets.PEAK_GROWTH})"], rows)


def _ten_terabytes(results: Results) -> Iterator[str]:
    if versions := results.get("10 TB"):
        yield (
            "### Ten terabytes\n\nA forged manifest of 40,000 shards of 256 MiB, in a fresh process. The peak is the "
            "whole\nprocess's. An append turns version 1001 into 1002.\n"
        )
        rows = [[name, *(_number(figures[name]) for figures in versions.values())] for name in versions["1002"]]
        yield _table(["", *(f"version {version}" for version in versions)], rows)


def _loaders(results: Results) -> Iterator[str]:
    measured = [(ratio, cells) for ratio in targets.BESIDE_LOADERS if (cells := ratio.cells(results))]
    if measured:
        yield "### Beside other loaders\n\nThousands of stored elements a second, in a shuffled epoch.\n"
    for ratio, cells in measured:
        rates = results[ratio.measure].values()
        rows = [[who, *(_number(each[who] / 1e3) for each in rates)] for who in next(iter(rates)) if who != ratio.below]
        shown = [f"{_bold_if(cell < ratio.targets[t], cell)} ({ratio.targets[t]:g})" for t, cell in cells.items()]
        yield _table([ratio.measure, *cells], [*rows, [f"Ratio to {ratio.below} (target)", *shown]])


def _shuffle_quality(results: Results) -> Iterator[str]:
    if shuffles := results.get(QUALITY):
        yield (
            "### Shuffle quality\n\nOne epoch of 1 GB that is sorted into 1,000 classes, in batches of 256, read as "
            f"from an object store. The default's\ntarget is {targets.LEAST_CLASSES} classes.\n"
        )
        keys = list(next(iter(shuffles.values())))
        rows = [[name, *(_number(of[key]) if key in of else "" for key in keys)] for name, of in shuffles.items()]
        classes = next(iter(shuffles.values()))[keys[0]]
        rows[0][1] = _bold_if(classes < targets.LEAST_CLASSES, classes)
        yield _table(["shuffle", *keys], rows)


def _first_batch(results: Results) -> Iterator[str]:
    if snapshots := results.get(FIRST_BATCH):
        yield (
            "### The first batch\n\nOpening a snapshot and taking one rank's first shuffled batch, in a fresh process. "
            "The shards are links to one real one.\nMedians of 3. "
            f"The targets are {targets.FIRST_BATCH_GROWTH} times the cost on 8 "
            f"ranks, and on 10 TB {targets.FIRST_BATCH_SECONDS} s and {targets.FIRST_BATCH_MB} MB.\n"
        )
        columns = []
        for title, figures in snapshots.items():
            *times, peak = figures.values()
            most = targets.FIRST_BATCH_GROWTH * times[0]
            if title == "10 TB":
                most = min(most, targets.FIRST_BATCH_SECONDS)
            columns.append(
                [*(_bold_if(each > most, each) for each in times), _bold_if(peak > targets.FIRST_BATCH_MB, peak)]
            )
        yield _table(["", *snapshots], [list(row) for row in zip(figures, *columns, strict=True)])


def _imports(results: Results) -> Iterator[str]:
    if "import in seconds" in results:
        imports, rows = results["import in seconds"]["import"], []
        for name, seconds in imports.items():
            ratio = seconds / imports["numpy"]
            rows.append([name, _number(seconds * 1e3), _bold_if(ratio > targets.IMPORT, ratio)])
        yield "### Import\n"
        yield _table(["import", "ms", f"ratio (≤ {targets.IMPORT})"], rows)


def tables(report: dict[str, Any]) -> str:
    machine, results = report["machine"], report["results"]
    packages = ", ".join(f"{name} {version}" for name, version in machine["packages"].items())
    parts = [
        f"Measured on {machine['date']} with {machine['cores']} cores of {machine['processor']},\n"
        f"Python {machine['python']}, {packages}. Medians of {report['repeats']}.\n"
        "A figure in bold misses its target. In the tables of ratios beside a peer, higher is better, also for size.\n",
        *_ratios(results, "Beside other formats", targets.BESIDE_PEERS),
        *_stores(results),
        *_ratios(results, "Beside TensorFlow, in its format", targets.BESIDE_TENSORFLOW),
        *_ratios(results, "Importing and exporting", targets.IN_AND_OUT),
        *_ratios(results, "Beside ourselves", targets.BESIDE_OURSELVES),
    ]
    for section in (
        _history,
        _columns,
        _gil,
        _contenders,
        _growth,
        _interchange_growth,
        _ten_terabytes,
        _loaders,
        _shuffle_quality,
        _first_batch,
        _imports,
    ):
        parts += section(results)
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
