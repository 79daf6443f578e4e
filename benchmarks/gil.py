"""The share of a scan's CPU time that holds the GIL. However many cores there are, that part runs on one."""

import ctypes
import functools
import hashlib
import os
import subprocess
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks import contenders as c
from benchmarks.data import Workload
from benchmarks.method import Session, drain
from benchmarks.suites import OURS

_TICKS = 1000


def _share(sampler: ctypes.CDLL, run: Callable[[], object], wanted_ticks: int) -> float:
    ticks, held = (ctypes.c_int.in_dll(sampler, name) for name in ("ticks", "ticks_with_gil"))
    sampler.start()
    try:
        while ticks.value < wanted_ticks:
            run()
    finally:
        sampler.stop()
    return held.value / ticks.value


def _work_for(seconds: float, step: Callable[[], object]) -> None:
    end = time.thread_time() + seconds
    while time.thread_time() < end:
        step()


def _known_quarter() -> None:
    """This thread holds the GIL for a quarter of the CPU time, and another hashes without it."""
    data = bytes(2**23)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(_work_for, 0.3, lambda: hashlib.sha256(data))
        _work_for(0.1, lambda: sum(range(10_000)))


@functools.cache
def _sampler() -> ctypes.CDLL:
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(__file__).with_suffix(".c"), f"{folder}/gil.so"
        subprocess.run([os.environ.get("CC", "cc"), "-shared", "-fPIC", source, "-o", library], check=True)
        sampler = ctypes.CDLL(library)
    share = _share(sampler, _known_quarter, 300)
    if not 0.15 < share < 0.35:
        raise AssertionError(f"the sampler doesn't work here: it found {share:.2f} where the share is 0.25")
    return sampler


def gil(session: Session, workload: Workload) -> None:
    ours = c.Ours(OURS, workload)
    path, ticks = session.files(ours), round(_TICKS * session.scale) + 1
    share = _share(_sampler(), lambda: drain(ours.batches(path, workload.per_mebibyte)), ticks)
    session.record("share of a scan with the GIL", workload.name, {OURS: share})
