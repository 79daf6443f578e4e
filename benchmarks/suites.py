"""What is measured beside the peers."""

import multiprocessing
import shutil
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from typing import Any

import numpy as np

import snapshot_io as sio
from benchmarks import contenders as c
from benchmarks.data import Workload, load
from benchmarks.method import Session, drain
from snapshot_io._views.snapshot import view_of

OURS, UNCOMPRESSED, ONE_THREAD = "snapshot_io", "snapshot_io uncompressed", "snapshot_io one thread"
TENSORFLOW_COMPRESSIONS = ("none", "gzip", "zlib", "snappy")
_RANDOM_READS = 3000


def _race_batches(
    session: Session, measure: str, readers: dict[str, tuple[Any, Any]], size: int, **others: Any
) -> None:
    runs = {}
    for name, (contender, path) in readers.items():
        workload = contender.workload
        workload.check(name, (e for batch in contender.batches(path, size) for e in contender.unbatch(batch)))
        runs[name] = partial(lambda contender, path: drain(contender.batches(path, size)), contender, path)
    session.race(measure, workload.name, len(workload.elements), runs | others)


def _write_and_read(
    session: Session, field: Sequence[c.Contender], suffix: str = "", zstd: c.BareZstd | None = None
) -> None:
    session.race_writes("write" + suffix, field, zstd and {"bare zstd": zstd.compress})
    readers = {each.name: (each, session.path(each.name)) for each in field if hasattr(each, "batches")}
    others = {"bare zstd": lambda: drain(zstd.decompress())} if zstd else {}
    _race_batches(session, "batched read" + suffix, readers, field[0].workload.per_mebibyte, **others)


def arrow(session: Session, workload: Workload, more: Sequence[c.Contender] = ()) -> list[c.Contender]:
    """The quick suite to tune by."""
    field = [c.Ours(OURS, workload), c.Arrow("Arrow", workload), c.Ours(ONE_THREAD, workload, threads=1), *more]
    zstd = c.BareZstd(workload)
    _write_and_read(session, field, zstd=zstd)
    sizes = {each.name: session.size(each.name) for each in field} | {"bare zstd": sum(map(len, zstd.frames))}
    session.record("size in bytes", workload.name, dict(sizes))
    return field


def peers(session: Session, workload: Workload) -> None:
    kinds = (c.Parquet, c.Lance, c.ArrayRecord, c.LitData, c.Granular, c.WebDataset)
    more = [
        c.Ours(UNCOMPRESSED, workload, compression="none"),
        *(kind(kind.__name__.replace("Gran", "gran"), workload) for kind in kinds),
    ]
    field: list[Any] = arrow(session, workload, more)
    runs = {}
    for each in (each for each in field if hasattr(each, "elements")):
        workload.check(each.name, each.elements(session.path(each.name)))
        runs[each.name] = partial(lambda each: drain(each.elements(session.path(each.name))), each)
    session.race("element read", workload.name, len(workload.elements), runs)
    _race_random_reads(
        session, workload, [each for each in field if hasattr(each, "getter") and each.name != ONE_THREAD]
    )


def _race_random_reads(session: Session, workload: Workload, field: Sequence[Any]) -> None:
    """Each reader is opened once, and every repeat asks all of them for the same new indices."""
    random = np.random.default_rng(1)
    draws = random.integers(len(workload.elements), size=(session.repeats + 1, _RANDOM_READS)).tolist()
    runs = {}
    for each in field:
        get, remaining = each.getter(session.path(each.name)), iter(draws[1:])
        workload.check(each.name, map(get, draws[0]), draws[0])
        runs[each.name] = partial(lambda get, remaining: drain(map(get, next(remaining))), get, remaining)
    session.race("random read", workload.name, _RANDOM_READS, runs)


def disk(session: Session, workload: Workload) -> None:
    _write_and_read(session, [c.Ours(OURS, workload), c.Arrow("Arrow", workload)], " on disk")


def training(session: Session, workload: Workload) -> None:
    path, count = session.path(OURS), len(workload.elements)
    ours = c.Ours(OURS, workload)
    ours.write(path)
    order = view_of(sio.open(path).shuffle(0)).order.locate(np.arange(count)).tolist()
    workload.check(
        "shuffle", (e for batch in sio.open(path).shuffle(0).batches(256) for e in ours.unbatch(batch)), order
    )
    runs: dict[str, Callable[[], object]] = {
        "sequential": lambda: drain(sio.open(path).batches(256)),
        "shuffled": lambda: drain(sio.open(path).shuffle(0).batches(256)),
        "resume at 90%": lambda: next(sio.open(path).shuffle(0)[count * 9 // 10 :].batches(256)),
    }
    small = {"images": "label", "embeddings": "id"}.get(workload.name)
    if small:
        runs["select"] = lambda: drain(sio.open(path).select(small).batches(256))
    session.race("epoch", workload.name, count, runs)


def _tensorflow_pair(workload: Workload, compression: str) -> tuple[c.Ours, c.TensorFlow]:
    ours = c.Ours(OURS, workload, format="tensorflow", compression=compression)
    return ours, c.TensorFlow(
        "TensorFlow", workload, compression=None if compression == "none" else compression.upper()
    )


def tensorflow_writes(session: Session, workload: Workload) -> None:
    for compression in TENSORFLOW_COMPRESSIONS:
        field = [
            *_tensorflow_pair(workload, compression),
            *[c.Ours("snapshot_io columnar", workload)] * (compression == "none"),
        ]
        session.race_writes(f"TensorFlow format write, {compression}", field)
        for each in field:
            workload.check(each.name, sio.open(session.path(each.name)))
        session.clear()


def tensorflow_reads(session: Session, workload: Workload) -> None:
    for compression in TENSORFLOW_COMPRESSIONS:
        ours, theirs = _tensorflow_pair(workload, compression)
        ours.write(session.path(OURS))
        theirs.save_again(session.path(OURS), session.path("TensorFlow"))
        readers = {
            OURS: (ours, session.path("TensorFlow")),
            "TensorFlow": (theirs, session.path("TensorFlow")),
            "snapshot_io on its own files": (ours, session.path(OURS)),
        }
        _race_batches(session, f"TensorFlow format read, {compression}", readers, 256)
        session.clear()


@cache
def _worker_rows() -> list[Any]:
    return load("rows").elements


def _write_rows(transaction: Any, times: int) -> Any:
    return transaction.write_part(element for _ in range(times) for element in _worker_rows())


def processes(session: Session) -> None:
    """A million rows from one writer process, and from two. The processes are started beforehand."""
    context, total = multiprocessing.get_context("spawn"), 10 * len(_worker_rows())

    def write(pool: ProcessPoolExecutor, count: int) -> None:
        with sio.begin(session.path("parts")) as transaction:
            snap = transaction.commit(pool.map(_write_rows, [transaction] * count, [10 // count] * count))
        if len(snap) != total:
            raise AssertionError("rows are missing")

    with ProcessPoolExecutor(2, context, _worker_rows) as pool:
        write(pool, 2)
        runs = {"one": partial(write, pool, 1), "two": partial(write, pool, 2)}
        session.race("writer processes", "rows", total, dict(runs), lambda name: shutil.rmtree(session.path("parts")))
