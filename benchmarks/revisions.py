"""A revised snapshot beside the same data written afresh, and what a long history costs."""

import statistics
import subprocess
import sys
import timeit
from functools import partial
from pathlib import Path

import numpy as np

import snapshot_io as sio
from benchmarks.data import Workload
from benchmarks.method import Session, drain, draw_takes, on_new_indices, size_of

REVISED, AFRESH = "revised", "written afresh"
READS = {name: f"revised {name}" for name in ("scan", "take", "shuffled epoch")}
COSTS, VALUE, BESIDE = "costs of revisions", "value", "beside"
_DELETING = "Bytes written to delete 1% / a thousandth of the snapshot's"
_OPENING = "`open` after 10,000 commits of metadata / after one"
_HISTORY = "The history's bytes for each append, after 1,000 / after 100"
_COMPACTING = "Peak memory of `compact` at ten times the data / at once"
MOST = {_DELETING: 1, _OPENING: 2, _HISTORY: 1.1, _COMPACTING: 1.1}

_COMPACT = """
import re, sys
import snapshot_io as sio
sio.compact(sys.argv[1])
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


def _without_a_hundredth(snap: sio.Snapshot) -> np.ndarray:
    return np.flatnonzero(np.random.default_rng(0).random(len(snap)) >= 0.01)


def revised(session: Session, workload: Workload) -> None:
    paths = {name: session.path(name) for name in (REVISED, AFRESH)}
    snap = sio.write(paths[REVISED], workload.elements)
    snap = sio.revise(paths[REVISED], snap[kept := _without_a_hundredth(snap)])
    scores = [{"added": score} for score in np.random.default_rng(1).random(len(kept), np.float32)]
    snap = sio.revise(paths[REVISED], sio.zip(snap, sio.write(session.path("scores"), scores)))
    sio.write(paths[AFRESH], (workload.elements[i] | score for i, score in zip(kept, scores, strict=True)))
    workload.check(REVISED, snap.select(*workload.elements[0]), kept)
    assert np.array_equal(snap.select("added").to_numpy()["added"], [score["added"] for score in scores])

    def scan(path: Path) -> None:
        drain(sio.open(path).batches(workload.per_mebibyte))

    def epoch(path: Path) -> None:
        drain(sio.open(path).shuffle(0).batches(256))

    for name, read in {"scan": scan, "shuffled epoch": epoch}.items():
        session.race(READS[name], workload.name, len(kept), {who: partial(read, path) for who, path in paths.items()})
    first, *takes = draw_takes(len(kept), session.repeats)
    opened = {who: sio.open(path) for who, path in paths.items()}
    for own in opened.values():
        drain(map(own.take, first))
    runs = {who: on_new_indices(own.take, takes) for who, own in opened.items()}
    session.race(READS["take"], workload.name, first.size, runs)


def _noise(path: Path, count: int) -> sio.Snapshot:
    random = np.random.default_rng(0)
    with sio.Writer(path) as writer:
        for _ in range(count // 1000):
            writer.write_batch({"data": random.integers(0, 256, (1000, 1000), np.uint8)})
    return writer.close()


def history(session: Session) -> None:
    def record(title: str, value: float, beside: float) -> None:
        session.record(COSTS, title, {VALUE: value, BESIDE: beside})

    peaks = []
    for count in (500_000, 50_000):
        snap = _noise(path := session.path(f"deleted {count}"), count)
        before, metadata = size_of(path), (path / "snapshot.metadata").stat().st_size
        sio.revise(path, snap[_without_a_hundredth(snap)])
        written = size_of(path) - before + metadata
        peaks.append(float(subprocess.check_output([sys.executable, "-c", _COMPACT, path])))
        session.clear()
    record(_DELETING, written, before / 1000)
    record(_COMPACTING, *peaks)

    paths = {count: session.path(f"commits {count}") for count in (max(2, round(10_000 * session.scale)), 1)}
    for count, path in paths.items():
        snap = _noise(path, 2000)
        for number in range(count):
            snap = sio.revise(path, snap, metadata={"number": number})
    del snap
    times = [[timeit.timeit(partial(sio.open, path), number=50) for path in paths.values()] for _ in range(20)]
    record(_OPENING, *map(statistics.median, zip(*times, strict=True)))

    sizes, path = {}, session.path("appends")
    for number in range(1, 1001):
        sio.write(path, [{"day": number}], mode="append")
        if number in (100, 1000):
            sizes[number] = size_of(path / "revisions") / (number - 1)
    record(_HISTORY, sizes[1000], sizes[100])
