"""Timing contenders in turn, and keeping the results."""

import gc
import os
import shutil
import statistics
import sys
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.contenders import Contender, Ours

TAKE = 256


def drain(items: Iterable[Any]) -> None:
    deque(items, maxlen=0)


def draw_takes(length: int, repeats: int, in_a_repeat: int = 10) -> np.ndarray:
    """The indices of each take of each repeat, after one repeat for the check."""
    random = np.random.default_rng(1)
    takes = [random.choice(length, TAKE, replace=False) for _ in range((repeats + 1) * in_a_repeat)]
    return np.reshape(takes, (repeats + 1, in_a_repeat, TAKE))


def on_new_indices(read: Callable[[Any], object], repeats: Iterable[Iterable[Any]]) -> Callable[[], None]:
    """A run that reads other elements each time, so that no cache answers."""
    remaining = iter(repeats)
    return lambda: drain(map(read, next(remaining)))


def _plain(name: str) -> str:
    return "".join(filter(str.isalnum, name))


def size_of(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def sync(folder: Path, drop_from_cache: bool = False) -> None:
    for path in [*folder.rglob("*"), folder]:
        descriptor = os.open(path, os.O_RDONLY)
        os.fsync(descriptor)
        if drop_from_cache:
            os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
        os.close(descriptor)


class Session:
    """`results[measure][workload][contender]` is in elements a second, unless the measure names another unit."""

    def __init__(self, folder: Path, cache: Path, repeats: int, scale: float, quick: bool) -> None:
        self.folder = folder
        self.cache = cache
        self.scale = scale
        self.quick = quick  # Only the peers with a target run, and their files stay in the cache for the next run.
        self.repeats = repeats
        self.results: dict[str, dict[str, dict[str, float]]] = {}

    def record(self, measure: str, workload: str, values: dict[str, float]) -> None:
        self.results.setdefault(measure, {}).setdefault(workload, {}).update(values)
        shown = ", ".join(
            f"{name} {value:,.4g}" if value < 1000 else f"{name} {value:,.0f}" for name, value in values.items()
        )
        print(f"{measure}, {workload}: {shown}", file=sys.stderr, flush=True)

    def race(
        self,
        measure: str,
        workload: str,
        count: int,
        runs: dict[str, Callable[[], object]],
        before: Callable[[str], object] = lambda name: None,
    ) -> None:
        seconds: dict[str, list[float]] = {name: [] for name in runs}
        for _ in range(self.repeats):
            for name, run in runs.items():
                before(name)
                # Otherwise one contender pays for a sweep over the input and over every library that is loaded.
                gc.collect()
                gc.freeze()
                start = time.perf_counter()
                run()
                seconds[name].append(time.perf_counter() - start)
        gc.unfreeze()
        self.record(measure, workload, {name: count / statistics.median(times) for name, times in seconds.items()})

    def path(self, name: str) -> Path:
        return self.folder / _plain(name)

    def files(self, contender: Contender) -> Path:
        """Where the contender's files are, which are written first if need be."""
        path = self.path(contender.name)
        if self.quick and not isinstance(contender, Ours):
            workload = contender.workload
            kept = self.cache / f"{workload.name}-{len(workload.elements)}-{_plain(contender.name)}"
            if not kept.exists():
                shutil.move(self._written(contender, path), kept)
            return kept
        return self._written(contender, path)

    def _written(self, contender: Contender, path: Path) -> Path:
        if not path.exists():
            contender.write(path)
        return path

    def race_writes(self, measure: str, contenders: Sequence[Contender]) -> None:
        """Each contender's files are left at its `path`."""

        def write(contender: Contender) -> None:
            contender.write(self.path(contender.name))
            sync(self.path(contender.name))

        workload = contenders[0].workload
        runs = {contender.name: partial(write, contender) for contender in contenders}
        self.race(measure, workload.name, len(workload.elements), runs, lambda n: shutil.rmtree(self.path(n), True))

    def race_scans(
        self,
        measure: str,
        readers: dict[str, tuple[Any, Path]],
        size: int,
        others: dict[str, Callable[[], object]] | None = None,
        before: Callable[[str], object] = lambda name: None,
    ) -> None:
        """A scan includes opening the files."""
        runs = {}
        for name, (contender, path) in readers.items():
            workload = contender.workload
            workload.check_batches(name, map(contender.comparable, contender.batches(path, size)))
            runs[name] = partial(lambda contender, path: drain(contender.batches(path, size)), contender, path)
        self.race(measure, workload.name, len(workload.elements), runs | (others or {}), before)

    def clear(self) -> None:
        for path in self.folder.iterdir():
            (os.unlink if path.is_symlink() else shutil.rmtree)(path)
