"""One writer process beside two."""

import multiprocessing
import shutil
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from typing import Any

import snapshot_io as sio
from benchmarks.method import Session
from snapshot_io._ops import bench

_ROWS, _TIMES = 100_000, 20


@cache
def _worker_rows(count: int) -> list[Any]:
    return bench.rows(count)


def _write_rows(transaction: Any, count: int, times: int) -> Any:
    return transaction.write_part(element for _ in range(times) for element in _worker_rows(count))


def processes(session: Session) -> None:
    """Two million rows. The processes are started beforehand."""
    count = max(1, round(_ROWS * session.scale))

    def write(pool: ProcessPoolExecutor, writers: int) -> None:
        with sio.begin(session.path("parts")) as transaction:
            parts = [pool.submit(_write_rows, transaction, count, _TIMES // writers) for _ in range(writers)]
            snap = transaction.commit([part.result() for part in parts])
        if len(snap) != count * _TIMES:
            raise AssertionError("rows are missing")

    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn"), _worker_rows, (count,)) as pool:
        write(pool, 2)
        runs = {"one": partial(write, pool, 1), "two": partial(write, pool, 2)}
        session.race("writer processes", "rows", count * _TIMES, runs, lambda _: shutil.rmtree(session.path("parts")))
