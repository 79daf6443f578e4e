"""The targets, as ratios of recorded results. Higher is better in each."""

import itertools
from collections.abc import Iterator
from statistics import geometric_mean
from typing import Any, NamedTuple

from benchmarks import (
    arrow_tables,
    csv_import,
    interchange_growth,
    json_lines,
    mapping,
    revisions,
    stores,
    tfrecords,
    views,
    windows,
)
from benchmarks.data import FLAT, T5
from benchmarks.loaders import BEST, MEASURES
from benchmarks.python_path import OF_PHRASES, PURE, RELEASE
from benchmarks.shuffling import FIRST_BATCH, QUALITY
from benchmarks.store_server import LATENCY
from benchmarks.suites import OURS, UNCOMPRESSED
from benchmarks.tensorflow_format import COMPRESSIONS, INFLATING, OWN_FILES

MEAN = "geometric mean"
# Ten times the data, and the import.
PEAK_GROWTH, PEAK_MIB, IMPORT = 1.1, 256, 2
# The manual's four windows of 32 MiB, and what is in flight.
STORE_EPOCH_MIB = 4 * 32 + 64

# A shuffle's classes in a batch, and the first batch: its cost beside that on 8 ranks, and its cost on 10 TB.
LEAST_CLASSES, FIRST_BATCH_GROWTH, FIRST_BATCH_SECONDS, FIRST_BATCH_MB = 150, 3, 1, 300


class Ratio(NamedTuple):
    title: str
    measure: str
    above: str
    below: str
    targets: dict[str, float]  # By workload, and perhaps for their mean.

    def cells(self, results: dict[str, Any]) -> dict[str, float]:
        measured = results.get(self.measure, {}).items()
        cells = {name: of[self.above] / of[self.below] for name, of in measured if {self.above, self.below} <= set(of)}
        if MEAN in self.targets and set(FLAT) <= set(cells):
            cells[MEAN] = geometric_mean(cells[name] for name in FLAT)
        return cells


def _each(*targets: float | None) -> dict[str, float]:
    """One target for all the workloads, or one for each."""
    values = targets * len(FLAT) if len(targets) == 1 else targets
    return {name: target for name, target in zip(FLAT, values, strict=False) if target}


BESIDE_PEERS = [
    Ratio("Write / Arrow", "write", OURS, "Arrow", _each(1.2) | {"chat": 1}),
    Ratio("Write / Vortex", "write", OURS, "Vortex", _each(1)),
    Ratio("Scan / Arrow", "scan", OURS, "Arrow", _each(1, 1.3, 0.8, 1, 1) | {MEAN: 1.3}),
    Ratio("Scan / Vortex", "scan", OURS, "Vortex", _each(1, 0.8, None, 1, None)),
    Ratio("Take / ArrayRecord", "take", OURS, "ArrayRecord", _each(1) | {"tokens": 2}),
    Ratio("Take / Lance", "take", OURS, "Lance", _each(1, 2, None, 1, 1)),
    Ratio("Take / Vortex", "take", OURS, "Vortex", _each(1, 0.7, None, 1, None)),
    Ratio("`snap[i]` / ArrayRecord", "snap[i]", OURS, "ArrayRecord", _each(1)),
    Ratio("Element read / Arrow", "element read", OURS, "Arrow", {"chat": 1}),
    Ratio("Vortex's size / ours", "size in bytes", "Vortex", OURS, _each(1, 1, 1, 1, 0.99)),
    Ratio("Arrow's size / ours", "size in bytes", "Arrow", OURS, {"images": 1.1, MEAN: 1}),
    Ratio("Uncompressed write / Lance", "write", UNCOMPRESSED, "Lance", _each(1)),
    Ratio("Uncompressed scan / Lance", "scan", UNCOMPRESSED, "Lance", _each(0.9)),
    Ratio("Uncompressed take / Lance", "take", UNCOMPRESSED, "Lance", _each(1)),
    Ratio("Write on disk / Arrow", "write on disk", OURS, "Arrow", {}),
    Ratio("Scan from disk / Arrow", "scan from disk", OURS, "Arrow", {}),
]
for ratio in BESIDE_PEERS:
    if "tokens" in ratio.targets:
        ratio.targets[T5] = ratio.targets["tokens"]
BESIDE_OURSELVES = [
    Ratio("Shuffled epoch / sequential", "epoch", "shuffled", "sequential", _each(0.5)),
    Ratio("`select` of a small field / full read", "epoch", "select", "sequential", {}),
    *(Ratio(f"`{kind}` / its sources", kind, views.VIEW, views.SOURCES, _each(0.8)) for kind in views.KINDS),
    *(
        Ratio(f"Revised / written afresh, {name}", measure, revisions.REVISED, revisions.AFRESH, _each(0.8))
        for name, measure in revisions.READS.items()
    ),
    Ratio("Take from 3 GB / from 0.1 GB", "take by size", "3 GB", "0.1 GB", {"embeddings": 0.5}),
    Ratio("Two writer processes / one", "writer processes", "two", "one", {}),
    *(
        Ratio(f"{PURE}, `{operation}` / commit {RELEASE}", f"{PURE} {operation}", PURE, RELEASE, _each(0.5))
        for operation in ("write", "scan", "take", "snap[i]")
    ),
    Ratio(f"{PURE}, {OF_PHRASES} / commit {RELEASE}", f"{PURE} {OF_PHRASES}", PURE, RELEASE, {"tokens": 0.5}),
]
BESIDE_LOADERS = [
    Ratio(f"{measure.capitalize()} / {BEST}", measure, OURS, BEST, {"tokens": 3, "mixed and packed": 3, "jpegs": 1})
    for measure in MEASURES.values()
]
FROM_A_STORE = [
    Ratio(title, measure, above, below, dict(zip(stores.COUNTS, targets, strict=False)))
    for title, measure, above, below, *targets in [
        ("Scan / Lance's", stores.PASSES, stores.SCAN, stores.LANCE, 1, 1),
        ("Take / Lance's", stores.TAKES, OURS, stores.LANCE, 1, 1),
        ("Shuffled epoch / Lance's scan", stores.PASSES, stores.EPOCH, stores.LANCE, 0.4, 0.25),
        (
            "Lance's time for the take / ours for the first batch",
            stores.TAKES,
            stores.FIRST_BATCH,
            stores.LANCE,
            0.8,
            0.8,
        ),
        ("Epoch with faults / without", stores.PASSES, stores.FAULTY, stores.EPOCH, 0.7, 0.7),
        ("Bytes stored / fetched in an epoch", stores.COSTS, stores.STORED, stores.FETCHED, 0.75, 0.75),
        ("The same with `segment_bytes=2**20`", stores.COSTS, stores.STORED, stores.SEGMENTS_FETCHED, 0.75, 0.75),
        ("First epoch with `cache_dir` / Lance's scan", stores.PASSES, stores.FILLING, stores.LANCE, 0.4, 0.4),
        ("Bytes stored / fetched in that epoch", stores.COSTS, stores.STORED, stores.FILLING_FETCHED, 0.99, 0.99),
        ("Later epoch with `cache_dir` / a local one", stores.PASSES, stores.CACHED, stores.LOCAL, 0.7, 0.7),
        (
            "Bytes needed / fetched in a cold take with `cache_dir`",
            stores.COSTS,
            stores.TAKE_NEEDED,
            stores.TAKE_FETCHED,
        ),
        ("Write / one that waits for each upload", stores.WRITES, OURS, stores.WAITING),
    ]
]
IN_AND_OUT = [
    Ratio("TFRecord import / `parse_example`", tfrecords.MEASURE, OURS, tfrecords.PARSING, _each(1)),
    Ratio("The same, uncompressed", tfrecords.MEASURE, UNCOMPRESSED, tfrecords.PARSING, {}),
    Ratio(
        "Parquet import / pyarrow rewriting", arrow_tables.IMPORT, OURS, arrow_tables.REWRITE, _each(1) | {"chat": 1}
    ),
    Ratio(
        "Arrow stream / scan", arrow_tables.STREAM, arrow_tables.STREAM, arrow_tables.SCAN, _each(0.8) | {"chat": 0.8}
    ),
    Ratio(
        "CSV import / pyarrow's CSV to Parquet",
        csv_import.IMPORT,
        OURS,
        csv_import.BEST,
        dict.fromkeys(csv_import.WORKLOADS, 0.7),
    ),
    Ratio("JSON Lines import / `json.loads`", json_lines.IMPORT, OURS, json_lines.LOADS, {"rows": 0.7, "chat": 0.7}),
    Ratio("JSON Lines export / `json.dumps`", json_lines.EXPORT, OURS, json_lines.DUMPS, {}),
    Ratio("`map` of GPT-2's tokenizer / that of datasets", mapping.TOKENIZING, OURS, mapping.DATASETS, {"text": 1.5}),
    Ratio("`map` of a slow function, two processes / one", mapping.SLOW, mapping.TWO, mapping.ONE, {"text": 1.7}),
    Ratio("JSON Lines import, two processes / one", mapping.IMPORTING, mapping.TWO, mapping.ONE, {}),
]
BESIDE_H5PY = [
    Ratio("One window / h5py", windows.ONE, OURS, windows.H5PY, dict.fromkeys(windows.WORKLOADS, 1.5)),
    Ratio("Take of windows / h5py", windows.BATCH, OURS, windows.H5PY, {}),
    Ratio("Shuffled windows / h5py's take", windows.BATCH, windows.EPOCH, windows.H5PY, {}),
    Ratio("h5py's size / ours", windows.SIZE, windows.H5PY, OURS, {}),
]
OTHER_COLUMNS = [
    Ratio("Arrow's size / ours", "column size in bytes", "Arrow", OURS, {}),
    Ratio("Raw size / ours", "column size in bytes", "raw", OURS, {}),
    Ratio("Scan / Arrow", "column scan", OURS, "Arrow", {}),
]


def _tensorflow() -> Iterator[Ratio]:
    for name in COMPRESSIONS:
        measure = f"TensorFlow format write, {name}"
        yield Ratio(f"Write, {name} / TensorFlow", measure, OURS, "TensorFlow", _each(30, 10, 2, 10))
    for name in COMPRESSIONS:
        measure = f"TensorFlow format read, {name}"
        yield Ratio(f"Read, {name} / TensorFlow", measure, OURS, "TensorFlow", _each(20, 4, 2, 4))
        yield Ratio(f"Read, {name} / {INFLATING}", measure, OURS, INFLATING, _each(0.8))
        yield Ratio(f"Read, {name}, files that we wrote / TensorFlow", measure, OWN_FILES, "TensorFlow", {})


BESIDE_TENSORFLOW = list(_tensorflow())


def store_costs(figures: dict[str, float]) -> Iterator[tuple[str, float, float | None]]:
    """Those figures of one workload in a store for which lower is better: title, value, and the most allowed."""
    for title, key, most in [
        ("Requests in an epoch", stores.REQUESTS, None),
        ("The same with `segment_bytes=2**20`", stores.SEGMENTS_REQUESTS, None),
        ("Requests for each MiB in the first epoch with `cache_dir`", stores.FILLING_REQUESTS, 1),
        ("Requests in a later epoch, with that of `open`", stores.CACHED_REQUESTS, 1),
        # A consumer that has waited for the store at all has waited for a request.
        ("Longest wait of a consumer at half speed, ms", stores.WAIT, LATENCY * 1e3),
        ("The same from local files, ms", stores.LOCAL_WAIT, None),
    ]:
        if key in figures:
            yield title, figures[key], most
    if stores.PEAK in figures:
        yield "Peak memory that an epoch adds, MiB", figures[stores.PEAK] - figures[stores.BEFORE], STORE_EPOCH_MIB
        yield (
            "Whole peak at ten times the data / at once",
            figures[stores.LARGE_PEAK] / figures[stores.PEAK],
            PEAK_GROWTH,
        )


def history_costs(results: dict[str, Any]) -> Iterator[tuple[str, float, float]]:
    """Title, value, and the most allowed."""
    for title, figures in results.get(revisions.COSTS, {}).items():
        yield title, figures[revisions.VALUE] / figures[revisions.BESIDE], revisions.MOST[title]


def _limits(results: dict[str, Any]) -> Iterator[tuple[str, float, float]]:
    """The other figures for which lower is better: title, value, and the most allowed."""
    yield from history_costs(results)
    for action, peak in results.get(interchange_growth.MEASURE, {}).items():
        growth = peak[interchange_growth.LARGE] / peak[interchange_growth.SMALL]
        yield f"Peak at ten times the size, {action}", growth, PEAK_GROWTH
    for action, peak in results.get("growth in peak MiB", {}).items():
        yield f"Peak at ten times the size, {action}", peak["3 GB"] / peak["0.3 GB"], PEAK_GROWTH
        yield f"Peak above numpy's in MiB, {action}", max(peak.values()) - peak["import numpy"], PEAK_MIB
    for size, figures in results.get(FIRST_BATCH, {}).items():
        *times, peak = figures.values()
        most = FIRST_BATCH_GROWTH * times[0]
        if size == "10 TB":
            most = min(most, FIRST_BATCH_SECONDS)
        yield f"Slowest first batch in s, {size}", max(times), most
        yield f"Peak of the first batch in MB, {size}", peak, FIRST_BATCH_MB
    for seconds in results.get("import in seconds", {}).values():
        yield from ((f"Import of {name} / numpy", seconds[name] / seconds["numpy"], IMPORT) for name in seconds)


def summary(results: dict[str, Any]) -> Iterator[str]:
    """A line for each ratio that was measured."""
    tables = BESIDE_PEERS, BESIDE_OURSELVES, BESIDE_LOADERS, IN_AND_OUT, OTHER_COLUMNS, BESIDE_TENSORFLOW, FROM_A_STORE
    for ratio in itertools.chain(*tables, BESIDE_H5PY):
        cells = []
        for name, value in ratio.cells(results).items():
            target = ratio.targets.get(name)
            verdict = "" if target is None else f" ({'MISSES ' * (value < target)}{target:g})"
            cells.append(f"{name} {value:.2f}{verdict}")
        if cells:
            yield f"{ratio.title.replace('`', ''):28} {', '.join(cells)}"
    for name, figures in results.get(stores.COSTS, {}).items():
        for title, value, most in store_costs(figures):
            verdict = "" if most is None else f" ({'MISSES ' * (value > most)}{most:g})"
            yield f"{title.replace('`', '')}, {name}: {value:.4g}{verdict}"
    for title, value, most in _limits(results):
        yield f"{title.replace('`', '')}: {value:.3g} ({'MISSES ' * (value > most)}{most:.3g})"
    if shuffles := results.get(QUALITY):
        classes = shuffles["The default"]["classes in a batch"]
        yield f"Classes in a shuffled batch: {classes:.0f} ({'MISSES ' * (classes < LEAST_CLASSES)}{LEAST_CLASSES})"
