"""From results to results.json, the tables of docs/benchmarks.md and the chart."""

import json
from pathlib import Path
from typing import Any

from benchmarks import targets
from benchmarks.data import NAMES

ROOT = Path(__file__).parents[1]
_MARKER = "<!-- The rest of this page is written by python -m benchmarks. -->\n"
_BY_CONTENDER = (
    "write",
    "batched read",
    "element read",
    "random read",
    "size in bytes",
    "write on disk",
    "batched read on disk",
)


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.1f}" if value >= 10 else f"{value:.2f}"


def _table(head: list[str], rows: list[list[str]]) -> str:
    lines = [head, ["---", *["---:"] * (len(head) - 1)], *rows]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def _targets_table(results: dict[str, Any]) -> str:
    keys, lines = [*NAMES, "mean"], []
    for row in targets.rows(results):
        cells = []
        for key in keys:
            text = _number(row.ratios[key]) if key in row.ratios else ""
            text = f"**{text}**" if row.misses(key) else text
            cells.append(text + (f" ({'≤ ' * row.at_most}{row.targets[key]:g})" if key in row.targets else ""))
        lines.append([row.title, *cells])
    return _table(["ratio (target)", *NAMES, "geometric mean"], lines)


def _scale_section(by_version: dict[str, dict[str, float]]) -> list[str]:
    rows = []
    for name, value in by_version["1002"].items():
        limit = targets.LIMITS_AT_SCALE.get(name)
        ours = f"**{_number(value)}**" if limit is not None and value >= limit else _number(value)
        rows.append([name, ours + ("" if limit is None else f" (< {limit:g})"), _number(by_version["1001"][name])])
    text = (
        "## Ten terabytes\n\nA forged manifest of 40,000 shards of 256 MiB, in a fresh process. The peak is the whole\n"
        "process's. An append turns version 1001 into 1002.\n"
    )
    return [text, _table(["", "version 1002 (target)", "version 1001"], rows)]


def tables(report: dict[str, Any]) -> str:
    machine, results = report["machine"], report["results"]
    packages = ", ".join(f"{name} {version}" for name, version in machine["packages"].items())
    parts = [
        f"Measured on {machine['date']} with {machine['cores']} cores of {machine['processor']},\n"
        f"Python {machine['python']}, {packages}. Medians of {report['repeats']}.\n",
        "## Targets\n\nA figure in bold misses its target.\n",
        _targets_table(results),
        "## Every contender\n\nThousands of elements a second, and sizes in MB.\n",
    ]
    for measure in _BY_CONTENDER:
        unit = 1e6 if measure.startswith("size") else 1e3
        rows = [
            [who, *(_number(results[measure][name][who] / unit) for name in NAMES)] for who in results[measure]["rows"]
        ]
        parts.append(_table([measure.removesuffix(" in bytes"), *NAMES], rows))
    parts.append(
        "## Ten times the size\n\nEmbeddings, streamed in a fresh process. Memory is the peak above `import numpy`.\n"
    )
    rows = []
    for action, seconds in results["growth in seconds"].items():
        peak = results["growth in peak MiB"][action]
        above = [_number(peak[size] - peak["import numpy"]) for size in seconds]
        rows.append([action, *map(_number, seconds.values()), *above, _number(peak["3 GB"] / peak["0.3 GB"])])
    parts.append(_table(["", "0.3 GB, s", "3 GB, s", "0.3 GB, MiB", "3 GB, MiB", "ratio of whole peaks"], rows))
    parts += _scale_section(results["10 TB"])
    imports = results["import in seconds"]["import"]
    rows = [[name, _number(seconds * 1e3), _number(seconds / imports["numpy"])] for name, seconds in imports.items()]
    parts += ["## Import\n", _table(["import", "ms", "ratio (≤ 2)"], rows)]
    return "\n".join(parts)


def publish(report: dict[str, Any]) -> None:
    """Measures that this run left out keep their recorded results."""
    from benchmarks.chart import draw

    file, page = ROOT / "benchmarks/results.json", ROOT / "docs/benchmarks.md"
    if file.exists():
        report = report | {"results": json.loads(file.read_text())["results"] | report["results"]}
    file.write_text(json.dumps(report, indent=1) + "\n")
    page.write_text(page.read_text().partition(_MARKER)[0] + _MARKER + "\n" + tables(report))
    draw(report["results"], ROOT / "docs/benchmarks.png")
