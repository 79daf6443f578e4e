"""The measurements of `snapshot-io bench`, on built-in data that is the same on every run or on the user's own."""

import contextlib
import re
import shutil
import statistics
import sys
import sysconfig
import tempfile
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from snapshot_io._base.errors import Problem, UnsupportedError, problem_of
from snapshot_io._base.limits import MIB
from snapshot_io._columns.columns import row_sizes
from snapshot_io._columns.dtypes import Array
from snapshot_io._formats.registry import FORMATS
from snapshot_io._views.snapshot import Snapshot, view_of
from snapshot_io._write.writer import write

Elements = list[dict[str, Any]]
Tokens = tuple[Array, Sequence[tuple[int, int]]]  # The ids, and where each token starts and ends.
_CROP = 128
_TURN = 600
_BATCH_SIZE = 256
_RANDOM_READS = 2000
# A pass over a snapshot too large for this long counts as far as it got.
_PASS_SECONDS = 3.0
_SAMPLE_BYTES = 32 * MIB
_SAMPLE_PLACES = 16


def rows(count: int) -> Elements:
    random = np.random.default_rng(0)
    labels, values = (
        random.integers(0, 10, count, np.int32),
        random.normal(size=(count, 16)).round(2).astype(np.float32),
    )
    return [{"id": i, "label": labels[i], "x": values[i]} for i in range(count)]


def _source_text() -> bytes:
    return b"".join(path.read_bytes() for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")))


def _words(text: bytes) -> Tokens:
    spans = [word.span() for word in re.finditer(rb"\S+", text)]
    vocabulary: dict[bytes, int] = {}
    return np.array([vocabulary.setdefault(text[a:b], len(vocabulary)) for a, b in spans], np.int32), spans


def tokens(count: int, tokenize: Callable[[bytes], Tokens] = _words) -> Elements:
    """Windows of the standard library's source, and the ids of their tokens, which by default are words."""
    text = _source_text()
    ids, spans = tokenize(text)
    random = np.random.default_rng(0)
    windows = zip(
        random.integers(0, len(ids) - 512, count).tolist(), random.integers(16, 513, count).tolist(), strict=True
    )
    return [{"ids": ids[at : at + n], "text": text[spans[at][0] : spans[at + n - 1][1]]} for at, n in windows]


def images(count: int, photos: Sequence[Array] = ()) -> Elements:
    """Crops of photos, or with none given of a generated picture with smooth areas and grain."""
    random = np.random.default_rng(0)
    if not photos:
        field = random.normal(size=(1024, 1024, 3)).cumsum(axis=0).cumsum(axis=1)
        photos = [(np.sin(field / 400) * 100 + 128 + random.normal(size=field.shape) * 2).astype(np.uint8)]
    elements = []
    for _ in range(count):
        label = int(random.integers(len(photos)))
        top, left = (random.integers(size - _CROP) for size in photos[label].shape[:2])
        elements.append({"image": photos[label][top : top + _CROP, left : left + _CROP].copy(), "label": label})
    return elements


def embeddings(count: int) -> Elements:
    vectors = np.random.default_rng(0).standard_normal((count, 768), np.float32)
    return [{"id": i, "vector": vectors[i]} for i in range(count)]


def chat(count: int) -> Elements:
    """Conversations of one to six turns of that source, of which one in ten has a score."""
    text, random = _source_text().decode(errors="replace"), np.random.default_rng(0)
    elements = []
    for number, turns in enumerate(random.integers(1, 7, count).tolist()):
        starts, lengths = random.integers(len(text) - _TURN, size=turns), random.integers(1, _TURN + 1, turns)
        messages = [
            {"role": "assistant" if turn % 2 else "user", "content": text[starts[turn] : starts[turn] + lengths[turn]]}
            for turn in range(turns)
        ]
        elements.append({"id": number, "messages": messages, "score": random.random() if number % 10 == 9 else None})
    return elements


WORKLOADS: dict[str, tuple[Callable[[int], Elements], int]] = {
    "rows": (rows, 100_000),
    "tokens": (tokens, 30_000),
    "images": (images, 3_000),
    "embeddings": (embeddings, 30_000),
    "chat": (chat, 20_000),
}


@dataclass(frozen=True)
class Measurement:
    """The speed and memory of one operation on one data set."""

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
    """A benchmark: how often each operation is repeated, on how many threads, and in which folder."""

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
