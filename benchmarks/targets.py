"""The targets, as ratios of recorded results."""

from collections.abc import Iterator
from statistics import geometric_mean
from typing import Any, NamedTuple

from benchmarks.data import NAMES
from benchmarks.suites import OURS, TENSORFLOW_COMPRESSIONS, UNCOMPRESSED

LIMITS_AT_SCALE = {"open, s of CPU": 0.3, "open, peak MB": 150, "pickled shuffled shard, MB": 10, "append, s": 1}


class Row(NamedTuple):
    title: str
    ratios: dict[str, float]  # By workload, and perhaps their "mean".
    targets: dict[str, float]
    at_most: bool = False

    def misses(self, key: str) -> bool:
        if key not in self.targets:
            return False
        return self.ratios[key] > self.targets[key] if self.at_most else self.ratios[key] < self.targets[key]


def rows(results: dict[str, Any]) -> Iterator[Row]:
    def ratios(measure: str, ours: str, peer: str, mean: bool = False) -> dict[str, float]:
        found = {name: cell[ours] / cell[peer] for name, cell in results[measure].items() if ours in cell}
        return found | {"mean": geometric_mean(found.values())} if mean else found

    def each(*targets: float) -> dict[str, float]:
        return dict(zip(NAMES, targets * (len(NAMES) // len(targets)), strict=True))

    yield Row("Batched read / Arrow", ratios("batched read", OURS, "Arrow", True), each(1) | {"mean": 1.3})
    yield Row("Write / Arrow", ratios("write", OURS, "Arrow"), dict.fromkeys(NAMES[1:], 1))
    yield Row("Size / Arrow", ratios("size in bytes", OURS, "Arrow", True), {"mean": 1}, at_most=True)
    yield Row(
        "Write / TensorFlow",
        ratios("TensorFlow format write, none", "snapshot_io columnar", "TensorFlow"),
        {"rows": 60},
    )
    yield Row("Element read / ArrayRecord", ratios("element read", OURS, "ArrayRecord"), each(2))
    yield Row("`snap[i]` / Lance", ratios("random read", OURS, "Lance"), each(1))
    yield Row("`snap[i]` uncompressed / granular", ratios("random read", UNCOMPRESSED, "granular"), each(0.5))
    yield Row("Shuffled epoch / sequential", ratios("epoch", "shuffled", "sequential"), each(0.5))
    yield Row(
        "`select` of a small field / full read", ratios("epoch", "select", "sequential"), dict.fromkeys(NAMES[2:], 5)
    )
    yield Row(
        "Time to the first batch at 90% / epoch", ratios("epoch", "shuffled", "resume at 90%"), each(0.05), at_most=True
    )
    yield Row("Two writer processes / one", ratios("writer processes", "two", "one"), {"rows": 1.7})
    for name in TENSORFLOW_COMPRESSIONS:
        measure = f"TensorFlow format write, {name}"
        yield Row(f"{measure} / TensorFlow", ratios(measure, OURS, "TensorFlow"), each(30, 10, 2, 10))
    for ours, whose in ((OURS, "its files"), ("snapshot_io on its own files", "our files")):
        for name in TENSORFLOW_COMPRESSIONS:
            measure = f"TensorFlow format read, {name}"
            yield Row(f"{measure}, {whose} / TensorFlow", ratios(measure, ours, "TensorFlow"), each(20, 4, 2, 4))
