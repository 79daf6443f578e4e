"""What is measured on each workload beside the peers."""

import gc
import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import snapshot_io as sio
from benchmarks import contenders as c
from benchmarks.data import Workload
from benchmarks.method import Session, drain, draw_takes, on_new_indices, size_of, sync
from snapshot_io._views.snapshot import view_of

OURS, UNCOMPRESSED, ONE_THREAD = "snapshot_io", "snapshot_io uncompressed", "snapshot_io one thread"
_KINDS: dict[str, Callable[..., c.Contender]] = {
    OURS: c.Ours,
    UNCOMPRESSED: partial(c.Ours, compression="none"),
    ONE_THREAD: partial(c.Ours, threads=1),
    "Arrow": c.Arrow,
    "Vortex": c.Vortex,
    "Lance": c.Lance,
    "ArrayRecord": c.ArrayRecord,
    "Parquet": c.Parquet,
}
_COLUMNAR = [OURS, "Arrow", "Vortex", UNCOMPRESSED, "Lance"]
_RANDOM_READS = 2000
_ELEMENT_READS = 100_000


def _field(session: Session, workload: Workload, with_targets: list[str], others: list[str]) -> list[Any]:
    if workload.name == "chat":
        return [c.Ours(OURS, workload), c.ArrowChat("Arrow", workload)]
    return [_KINDS[name](name, workload) for name in with_targets + ([] if session.quick else others)]


def write(session: Session, workload: Workload) -> None:
    session.race_writes("write", _field(session, workload, _COLUMNAR, [ONE_THREAD, "Parquet"]))


def size(session: Session, workload: Workload) -> None:
    field = _field(session, workload, [OURS, "Arrow", "Vortex"], [UNCOMPRESSED, "Lance", "ArrayRecord", "Parquet"])
    session.record("size in bytes", workload.name, {each.name: size_of(session.files(each)) for each in field})


def scan(session: Session, workload: Workload) -> None:
    field = _field(session, workload, _COLUMNAR, [ONE_THREAD, "Parquet"])
    session.race_scans("scan", {each.name: (each, session.files(each)) for each in field}, workload.per_mebibyte)


def elements(session: Session, workload: Workload) -> None:
    count, runs = min(len(workload.elements), _ELEMENT_READS), {}

    def read(contender: Any) -> Any:
        return itertools.islice(contender.elements(session.files(contender)), count)

    for each in _field(session, workload, [OURS], [UNCOMPRESSED, "ArrayRecord"]):
        workload.check(each.name, read(each), range(count))
        runs[each.name] = partial(lambda each: drain(read(each)), each)
    session.race("element read", workload.name, count, runs)


def take(session: Session, workload: Workload) -> None:
    """Each reader is opened once, and every repeat asks all of them for the same new indices."""
    (first, *repeats), runs = draw_takes(len(workload.elements), session.repeats), {}
    for each in _field(session, workload, [OURS, "ArrayRecord", "Vortex", UNCOMPRESSED, "Lance"], []):
        read = each.taker(session.files(each))
        order = np.sort(first) if each.takes_in_stored_order else first
        workload.check_batches(each.name, map(read, first), order.ravel())
        runs[each.name] = on_new_indices(read, repeats)
    session.race("take", workload.name, first.size, runs)


def index(session: Session, workload: Workload) -> None:
    random, runs = np.random.default_rng(1), {}
    first, *repeats = random.integers(len(workload.elements), size=(session.repeats + 1, _RANDOM_READS)).tolist()
    for each in _field(session, workload, [OURS, "ArrayRecord"], [UNCOMPRESSED, "Lance"]):
        read = each.getter(session.files(each))
        workload.check(each.name, map(read, first), first)
        runs[each.name] = on_new_indices(read, repeats)
    session.race("snap[i]", workload.name, _RANDOM_READS, runs)


def epoch(session: Session, workload: Workload) -> None:
    path, count = session.files(c.Ours(OURS, workload)), len(workload.elements)
    order = view_of(sio.open(path).shuffle(0)).order.locate(np.arange(count))
    workload.check_batches("shuffle", sio.open(path).shuffle(0).batches(256), order)
    runs: dict[str, Callable[[], object]] = {
        "sequential": lambda: drain(sio.open(path).batches(256)),
        "shuffled": lambda: drain(sio.open(path).shuffle(0).batches(256)),
    }
    small = {"images": "label", "embeddings": "id", "jpegs": "label"}.get(workload.name)
    if small:
        runs["select"] = lambda: drain(sio.open(path).select(small).batches(256))
    session.race("epoch", workload.name, count, runs)


def disk(session: Session, workload: Workload) -> None:
    field = _field(session, workload, [OURS, "Arrow"], ["Vortex"])
    session.race_writes("write on disk", field)
    readers = {each.name: (each, session.path(each.name)) for each in field}

    def drop_from_cache(name: str) -> None:
        gc.collect()  # The pages of a file that is still mapped would stay.
        sync(session.path(name), drop_from_cache=True)

    session.race_scans("scan from disk", readers, workload.per_mebibyte, before=drop_from_cache)
