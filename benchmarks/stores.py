"""Reading from an object store, beside Lance on the same server, and writing to it."""

import itertools
import json
import multiprocessing
import os
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import cached_property
from typing import Any
from unittest import mock

import numpy as np

import snapshot_io as sio
from benchmarks import contenders as c
from benchmarks import data
from benchmarks.method import TAKE, Session, drain, draw_takes, on_new_indices
from benchmarks.shuffling import repeat_shards
from benchmarks.store_server import Store, serving
from benchmarks.suites import OURS
from snapshot_io._storage.uploads import Uploads

COUNTS = {"jpegs": 12_000, "tokens": 120_000}
ROWS = ["scan", "take", "epoch", "first-batch", "segments", "cache", "cached-take", "faults", "wait", "memory", "write"]

# The measures. The last holds counts and other figures that need no peer, and the others are rates.
PASSES, TAKES, WRITES, COSTS = "pass over a store", "take from a store", "write to a store", "cost of a store"
LANCE, SCAN, EPOCH, LOCAL = "Lance", "scan", "shuffled epoch", "local epoch"
FILLING, CACHED, FAULTY = "first epoch with cache_dir", "later epoch with cache_dir", "epoch with faults"
FIRST_BATCH, WAITING = "first shuffled batch", "waiting for each upload"
STORED, FETCHED, SEGMENTS_FETCHED = "bytes stored", "bytes in an epoch", "bytes in an epoch of long segments"
REQUESTS, SEGMENTS_REQUESTS = "requests in an epoch", "requests in an epoch of long segments"
FILLING_FETCHED, FILLING_REQUESTS = "bytes that fill the cache", "requests for each MiB that fills the cache"
CACHED_REQUESTS = "requests in a cached epoch"
TAKE_NEEDED, TAKE_FETCHED = "bytes of a cold take", "bytes of a cold take with cache_dir"
WAIT, LOCAL_WAIT = "longest wait in ms", "longest local wait in ms"
PEAK, LARGE_PEAK, BEFORE = "peak MiB", "peak MiB at ten times the data", "MiB before the epoch"

# Lance's best on this server. It reads some of them only once in a process.
_LANCE_ENVIRONMENT = {"LANCE_IO_THREADS": "512", "LANCE_CPU_THREADS": "2", "LANCE_MAX_IOP_SIZE": str(2**22)}
_LANCE_UNTHROTTLED = dict.fromkeys(
    ["lance_aimd_initial_rate", "lance_aimd_max_rate", "lance_aimd_burst_capacity"], "100000"
)
_LANCE_BLOCK_BYTES = 2**18
_SHARDS = 4  # In a write. With the default size there would be one, and nothing to overlap.
_BATCH, _TAKES_IN_A_REPEAT, _MOST_PROCESSES = 256, 4, 3

_MEASURE_MEMORY = """
import json, re, sys
from snapshot_io import Loader, open as open_snapshot
def status(name):
    return int(re.search(name + r":\\s*(\\d+)", open("/proc/self/status").read())[1]) / 1024
url, options, field = json.loads(sys.argv[1])
loader = Loader(open_snapshot(url, storage_options=options), 256, shuffle=True)
before = status("VmRSS")
length = sum(sum(map(len, batch[field])) for batch in loader)
print(json.dumps([length, before, status("VmHWM")]))
"""


def _hashes(batches: Iterable[data.Batch]) -> list[int]:
    """One for each element, so that epochs can be compared without being kept."""

    def values(column: Any) -> list[Any]:
        if isinstance(column, sio.VarLen):
            column = column.values, column.offsets
        if not isinstance(column, tuple):
            return list(column)
        joined, ends = column[0].tobytes(), (column[1] * column[0].itemsize).tolist()
        return [joined[start:stop] for start, stop in itertools.pairwise(ends)]

    return [hash(row) for batch in batches for row in zip(*(values(batch[key]) for key in sorted(batch)), strict=True)]


def _epoch(snap: sio.Snapshot, **options: Any) -> Iterator[data.Batch]:
    return iter(sio.Loader(snap, _BATCH, shuffle=True, **options))


def _longest_wait(batches: Iterator[data.Batch], step_seconds: float) -> float:
    """In ms, after the first batch. The steps sleep, as they would while an accelerator works."""
    waits, batch = [], next(batches)
    while batch is not None:
        time.sleep(step_seconds)
        start = time.perf_counter()
        batch = next(batches, None)
        waits.append(time.perf_counter() - start)
    return max(waits) * 1e3


class _Served:
    """One workload on the server, and its measures."""

    def __init__(self, session: Session, workload: data.Workload, store: Store, faulty: Store) -> None:
        self._session, self._workload, self._store, self._faulty = session, workload, store, faulty
        self._path = session.files(c.Ours(OURS, workload))
        self._cache = session.path("downloads")
        self._stored = sio.open(self._path).info.stored_bytes
        self._record({STORED: self._stored})

    def _record(self, figures: dict[str, float]) -> None:
        self._session.record(COSTS, self._workload.name, figures)

    def _url(self, name: str) -> str:
        return f"s3://{self._session.folder.name}/{name}"

    def _open(self, store: Store | None = None, **options: Any) -> sio.Snapshot:
        return sio.open(self._url(self._path.name), storage_options=(store or self._store).options, **options)

    def _empty_cache(self) -> None:
        shutil.rmtree(self._cache, ignore_errors=True)

    @cached_property
    def _lance(self) -> tuple[c.Lance, Any]:
        files = self._session.files(c.Lance(LANCE, self._workload))
        if not (served := self._session.path(LANCE)).exists():
            served.symlink_to(files)
        options = self._store.lance_options | _LANCE_UNTHROTTLED
        return c.Lance(LANCE, self._workload, storage_options=options, block_size=_LANCE_BLOCK_BYTES), self._url(
            served.name
        )

    @cached_property
    def _in_order(self) -> list[int]:
        return _hashes(map(self._workload.collate, data.groups(self._workload.elements, 1000)))

    def _shuffled(self, **options: Any) -> list[int]:
        """The elements of a local epoch, whose order a store's must have too."""
        hashes = _hashes(_epoch(sio.open(self._path), **options))
        self._check("a local epoch", sorted(hashes), sorted(self._in_order))
        return hashes

    def _check(self, who: str, got: object, expected: object) -> None:
        if got != expected:
            raise AssertionError(f"{who} read {self._workload.name} wrongly")

    def _checked_counts(self, who: str, read: Callable[[], Iterable[data.Batch]], hashes: list[int]) -> tuple[int, int]:
        self._store.counts()
        self._check(who, _hashes(read()), hashes)
        return self._store.counts()

    def passes(self, rows: Collection[str]) -> None:
        size, counts = self._workload.per_mebibyte, {}
        # In turn, so the cache is full for the epoch that follows the first.
        contenders: dict[str, tuple[set[str], Callable[[], Iterable[data.Batch]]]] = {
            LANCE: ({"scan", "epoch", "cache"}, lambda: self._lance[0].batches(self._lance[1], size)),
            SCAN: ({"scan"}, lambda: self._open().batches(size)),
            EPOCH: ({"epoch", "faults", "wait"}, lambda: _epoch(self._open())),
            FAULTY: ({"faults"}, lambda: _epoch(self._open(self._faulty))),
            FILLING: ({"cache"}, lambda: _epoch(self._open(cache_dir=self._cache))),
            CACHED: ({"cache"}, lambda: _epoch(self._open(cache_dir=self._cache))),
            LOCAL: ({"cache"}, lambda: _epoch(sio.open(self._path))),
        }
        chosen = {name: read for name, (wanted_for, read) in contenders.items() if wanted_for & set(rows)}
        if not chosen:
            return
        shuffled = self._shuffled() if set(chosen) - {LANCE, SCAN} else []
        for name, read in chosen.items():
            counts[name] = self._checked_counts(name, read, self._in_order if name in (LANCE, SCAN) else shuffled)
        if EPOCH in counts:
            self._record({REQUESTS: counts[EPOCH][0], FETCHED: counts[EPOCH][1]})
        runs = {name: lambda read=read: drain(read()) for name, read in chosen.items()}
        if FILLING in counts:
            requests, fetched = counts[FILLING]
            figures = {FILLING_REQUESTS: requests / self._stored * 2**20, CACHED_REQUESTS: counts[CACHED][0]}
            self._record(figures | {FILLING_FETCHED: fetched})
        count = len(self._workload.elements)
        self._session.race(PASSES, self._workload.name, count, runs, lambda n: n == FILLING and self._empty_cache())

    def takes(self, rows: Collection[str]) -> None:
        """The first batch counts as a whole repeat of takes, so the ratio of their rates is that of their times."""
        first, *repeats = draw_takes(len(self._workload.elements), self._session.repeats, _TAKES_IN_A_REPEAT)
        readers = {LANCE: self._lance[0].taker(self._lance[1])} | ({OURS: self._open().take} if "take" in rows else {})
        runs: dict[str, Callable[[], object]] = {}
        for name, read in readers.items():
            indices = np.sort(first) if name == LANCE else first
            self._check(name, _hashes(map(read, first)), [self._in_order[i] for i in indices.flat])
            runs[name] = on_new_indices(read, repeats)
        # Ending an epoch is no part of its first batch, and must not go on into the next contender's time.
        epochs: list[Iterator[data.Batch]] = []

        def first_batch() -> data.Batch:
            epochs.append(_epoch(self._open()))
            return next(epochs[-1])

        def end_epochs(name: str = "") -> None:
            epochs.clear()
            while self._store.counts()[0]:
                time.sleep(0.1)

        if "first-batch" in rows:
            self._check(FIRST_BATCH, _hashes([first_batch()]), self._shuffled()[:_BATCH])
            runs[FIRST_BATCH] = first_batch
        self._session.race(TAKES, self._workload.name, first.size, runs, end_epochs)
        end_epochs()

    def segments(self) -> None:
        options = {"segment_bytes": 2**20}
        counts = self._checked_counts(EPOCH, lambda: _epoch(self._open(), **options), self._shuffled(**options))
        self._record(dict(zip((SEGMENTS_REQUESTS, SEGMENTS_FETCHED), counts, strict=True)))

    def cached_take(self) -> None:
        """What a take needs is what it fetches without a cache."""
        indices = np.random.default_rng(1).choice(len(self._workload.elements), TAKE, replace=False)
        self._empty_cache()
        for name, options in {TAKE_NEEDED: {}, TAKE_FETCHED: {"cache_dir": self._cache}}.items():
            snap, expected = self._open(**options), [self._in_order[i] for i in indices]
            self._record({name: self._checked_counts(name, lambda snap=snap: [snap.take(indices)], expected)[1]})

    def wait(self) -> None:
        step_seconds = 2 * _BATCH / self._session.results[PASSES][self._workload.name][EPOCH]
        repeats = range(min(self._session.repeats, _MOST_PROCESSES))
        for name, open_it in {WAIT: self._open, LOCAL_WAIT: lambda: sio.open(self._path)}.items():
            self._record({name: statistics.median(_longest_wait(_epoch(open_it()), step_seconds) for _ in repeats)})

    def memory(self) -> None:
        """Each epoch has a fresh process. The larger snapshot's shards are links to those of the smaller."""
        large = shutil.copytree(self._path, self._session.path("large"), copy_function=os.link)
        repeat_shards(large, 10)
        field = next(key for key, (dtype, _) in self._workload.fields.items() if dtype is bytes)
        length = sum(len(element[field]) for element in self._workload.elements)
        for name, path, times in ((LARGE_PEAK, large, 10), (PEAK, self._path, 1)):
            task = json.dumps([self._url(path.name), self._store.options, field])
            runs = [
                json.loads(subprocess.check_output([sys.executable, "-c", _MEASURE_MEMORY, task]))
                for _ in range(1 if self._session.quick else _MOST_PROCESSES)
            ]
            lengths, before, peaks = zip(*runs, strict=True)
            self._check(name, set(lengths), {times * length})
            self._record({name: statistics.median(peaks), BEFORE: statistics.median(before)})

    def write(self) -> None:
        path = self._session.path("written")
        options = {"storage_options": self._store.options, "shard_bytes": self._stored // _SHARDS}

        def write() -> None:
            sio.write(self._url(path.name), iter(self._workload.elements), **options)

        def write_and_wait() -> None:
            with mock.patch.object(Uploads, "finish", lambda uploads, file: file.finish()):
                write()

        runs = {OURS: write, WAITING: write_and_wait}
        for name, run in runs.items():
            run()
            self._check(name, _hashes(sio.open(path).batches(_BATCH)), self._in_order)
            shutil.rmtree(path)
        count = len(self._workload.elements)
        self._session.race(WRITES, self._workload.name, count, runs, lambda name: shutil.rmtree(path, True))


def _measure(session: Session, names: list[str], rows: Collection[str]) -> dict[str, Any]:
    os.environ.update(_LANCE_ENVIRONMENT)
    # The session's folder is the bucket.
    with serving(session.folder.parent) as store, serving(session.folder.parent, seed_of_faults=0) as faulty:
        for name in names:
            served = _Served(session, data.load(name, session.scale, session.cache, COUNTS[name]), store, faulty)
            served.passes(rows)
            if {"take", "first-batch"} & set(rows):
                served.takes(rows)
            for row in ("segments", "cached-take", "wait", "memory", "write"):
                if row in rows:
                    getattr(served, row.replace("-", "_"))()
            session.clear()
    return session.results


def stores(session: Session, workloads: Collection[str], rows: Collection[str]) -> None:
    """It runs in a process of its own, so that Lance's settings hold here and nowhere else."""
    names = [name for name in COUNTS if name in workloads]
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        session.results = process.submit(_measure, session, names, rows).result()
