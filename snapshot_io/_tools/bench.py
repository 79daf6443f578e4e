"""Measuring this library on built-in data, or on the user's own snapshot."""

import contextlib
import re
import shutil
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from snapshot_io._errors import Problem, UnsupportedError, problem_of
from snapshot_io._formats.registry import FORMATS
from snapshot_io._limits import MIB
from snapshot_io._tools.workloads import WORKLOADS
from snapshot_io._types.columns import row_sizes
from snapshot_io._views.snapshot import Snapshot, view_of
from snapshot_io._writer.writer import write

_BATCH_SIZE = 256
_RANDOM_READS = 2000
# A pass over a snapshot too large for this long counts as far as it got.
_PASS_SECONDS = 3.0
_SAMPLE_BYTES = 32 * MIB
_SAMPLE_PLACES = 16


@dataclass(frozen=True)
class Measurement:
    data: str
    format: str
    compression: str
    operation: str
    elements_per_second: float
    megabytes_per_second: float  # Of values, before compression.
    stored_bytes: int
    peak_memory_bytes: int | None  # How far the process grew above its size at the start.


@dataclass(frozen=True)
class Bench:
    repeats: int
    threads: int | None
    folder: str | None

    def built_in(self, names: Iterable[str], scale: float) -> Generator[Measurement, None, None]:
        with tempfile.TemporaryDirectory(prefix="snapshot-io-bench-", dir=self.folder) as folder:
            for name in names:
                make, count = WORKLOADS[name]
                yield from self._write_and_read(name, make(max(1, round(count * scale))), Path(folder), {})

    def own(self, snap: Snapshot, skipped: Callable[[str], None]) -> Generator[Measurement, None, None]:
        if not len(snap):
            raise ValueError(Problem(f"{snap.info.path} has no elements to measure with."))
        yield from self._reads("snapshot", snap, _value_bytes(snap))
        count = min(len(snap), 100_000, max(1, int(_SAMPLE_BYTES / (view_of(snap).order.element_bytes + 1))))
        places = [snap.shard(i, _SAMPLE_PLACES) for i in range(_SAMPLE_PLACES)]
        sample = [element for place in places for element in place[: -(-count // _SAMPLE_PLACES)]][:count]
        with tempfile.TemporaryDirectory(prefix="snapshot-io-bench-", dir=self.folder) as folder:
            for name, format in FORMATS.items():
                try:
                    for compression in format.compressions:
                        options = {"format": name, "compression": compression, "spec": snap.spec}
                        yield from self._write_and_read("sample", sample, Path(folder), options)
                except UnsupportedError as error:
                    skipped(f"Skipped the {name} format. {problem_of(error).what}")

    def _write_and_read(
        self, name: str, elements: list[Any], folder: Path, options: dict[str, Any]
    ) -> Iterator[Measurement]:
        written: list[Snapshot] = []

        def write_once() -> int:
            written.append(write(folder / str(len(written)), elements, threads=self.threads, **options))
            return len(elements)

        def remove_last() -> None:
            if written:
                shutil.rmtree(written[-1].info.path)

        rate, peak = self._measure(write_once, before=remove_last)
        snap = written[-1]
        element_bytes = _value_bytes(snap)
        yield _measurement(name, snap, "write", rate, element_bytes, peak)
        yield from self._reads(name, snap, element_bytes)
        remove_last()

    def _reads(self, name: str, snap: Snapshot, element_bytes: float) -> Iterator[Measurement]:
        random = np.random.default_rng(0)

        # Each repeat draws new indices, so that no cache answers.
        def take() -> int:
            draws = random.integers(len(snap), size=(-(-_RANDOM_READS // _BATCH_SIZE), _BATCH_SIZE))
            return _drain(map(snap.take, draws), _BATCH_SIZE)

        def random_access() -> int:
            return _drain(map(snap.__getitem__, random.integers(len(snap), size=_RANDOM_READS).tolist()), 1)

        operations = {
            "element read": lambda: _drain(snap, 1),
            "batched read": lambda: min(len(snap), _drain(snap.batches(_BATCH_SIZE), _BATCH_SIZE)),
            "shuffled read": lambda: min(len(snap), _drain(snap.shuffle(0).batches(_BATCH_SIZE), _BATCH_SIZE)),
            "random access": random_access,
            "take": take,
        }
        for operation, run in operations.items():
            rate, peak = self._measure(run)
            yield _measurement(name, snap, operation, rate, element_bytes, peak)

    def _measure(self, run: Callable[[], int], before: Callable[[], None] = lambda: None) -> tuple[float, int | None]:
        """The median of elements a second, and the growth of memory."""
        rates, resident = [], _reset_peak_memory()
        for _ in range(self.repeats):
            before()
            start = time.perf_counter()
            rates.append(run() / (time.perf_counter() - start))
        peak = _memory("VmHWM")
        return statistics.median(rates), None if peak is None or resident is None else max(0, peak - resident)


def _measurement(
    name: str, snap: Snapshot, operation: str, rate: float, element_bytes: float, peak: int | None
) -> Measurement:
    info = snap.info
    return Measurement(
        name, info.format, info.compression, operation, rate, rate * element_bytes / 1e6, info.stored_bytes, peak
    )


def _value_bytes(snap: Snapshot) -> float:
    """The average size of an element's values, from a sample; unlike its raw size, the same in any format."""
    with contextlib.closing(view_of(snap.shuffle(0)[:1000]).chunks()) as chunks:
        chunk = next(chunks)
    return sum(int(row_sizes(column).sum()) for column in chunk.columns) / chunk.size


def _drain(items: Iterable[Any], elements_each: int) -> int:
    count, deadline = 0, time.perf_counter() + _PASS_SECONDS
    for count, _ in enumerate(items, 1):
        if (elements_each > 1 or not count % 16) and time.perf_counter() > deadline:
            break
    return count * elements_each


def _memory(field: str) -> int | None:
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            if match := re.search(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text()):
                return int(match[1]) * 1024
    elif sys.platform == "darwin":
        import resource

        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return None


def _reset_peak_memory() -> int | None:
    with contextlib.suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")
    return _memory("VmHWM")
