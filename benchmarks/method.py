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

from benchmarks.contenders import Contender


def drain(items: Iterable[Any]) -> None:
    deque(items, maxlen=0)


def sync(folder: Path) -> None:
    for path in [*folder.rglob("*"), folder]:
        descriptor = os.open(path, os.O_RDONLY)
        os.fsync(descriptor)
        os.close(descriptor)


class Session:
    """`results[measure][workload][contender]` is in elements a second, unless the measure names another unit."""

    def __init__(self, folder: Path, repeats: int) -> None:
        self.folder = folder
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
        return self.folder / "".join(filter(str.isalnum, name))

    def race_writes(self, measure: str, contenders: Sequence[Contender], others: dict[str, Any] | None = None) -> None:
        """Each contender's files are left at its `path`."""

        def write(contender: Contender) -> None:
            contender.write(self.path(contender.name))
            sync(self.path(contender.name))

        workload = contenders[0].workload
        runs = {contender.name: partial(write, contender) for contender in contenders} | (others or {})
        self.race(measure, workload.name, len(workload.elements), runs, lambda n: shutil.rmtree(self.path(n), True))

    def size(self, name: str) -> int:
        return sum(path.stat().st_size for path in self.path(name).rglob("*") if path.is_file())

    def clear(self) -> None:
        for path in self.folder.iterdir():
            shutil.rmtree(path)
