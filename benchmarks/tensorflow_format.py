"""TensorFlow's format, beside TensorFlow. It is slow enough that both sides get only the start of each workload."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import snapshot_io as sio
from benchmarks import contenders as c
from benchmarks.data import Workload
from benchmarks.method import Session, drain
from benchmarks.suites import OURS

COMPRESSIONS = ("none", "snappy", "gzip", "zlib")
INFLATING, OWN_FILES = "inflating alone", "snapshot_io on its own files"
WRITTEN = {"rows": 10_000, "tokens": 5_000, "images": 600, "embeddings": 5_000}
_READ = {"rows": 50_000, "tokens": 15_000, "images": 1_500, "embeddings": 15_000}
_PIECE = 256 * 1024


def _pair(workload: Workload, count: int, compression: str) -> tuple[c.Ours, c.TensorFlow]:
    start = Workload(workload.name, workload.elements[:count])
    theirs = c.TensorFlow("TensorFlow", start, compression=None if compression == "none" else compression.upper())
    return c.OursPadded(OURS, start, format="tensorflow", compression=compression), theirs


def writes(session: Session, workload: Workload) -> None:
    for compression in COMPRESSIONS:
        session.clear()
        field = _pair(workload, WRITTEN[workload.name], compression)
        session.race_writes(f"TensorFlow format write, {compression}", field)
        for each in field:
            each.workload.check(each.name, sio.open(session.path(each.name)))


def _inflate(compression: str, file: Path) -> None:
    """With ISA-L, as we do, in pieces that stay in the processor's cache."""
    from isal import isal_zlib

    stream = isal_zlib.decompressobj(31 if compression == "gzip" else 15)
    with file.open("rb", buffering=0) as source:
        while piece := source.read(_PIECE):
            stream.decompress(piece)
    if not stream.eof or stream.unused_data:
        raise AssertionError(f"{file} is not one whole stream")


def _inflate_all(compression: str, files: list[Path]) -> None:
    if not files:
        raise AssertionError("there is nothing to inflate")
    with ThreadPoolExecutor(c.THREADS) as pool:
        drain(pool.map(partial(_inflate, compression), files))


def reads(session: Session, workload: Workload) -> None:
    own, saved = session.path(OURS), session.path("TensorFlow")
    for compression in COMPRESSIONS:
        session.clear()
        ours, theirs = _pair(workload, _READ[workload.name], compression)
        ours.write(own)
        theirs.save_again(own, saved)
        readers = {OURS: (ours, saved), "TensorFlow": (theirs, saved), OWN_FILES: (ours, own)}
        others = {}
        if compression in ("gzip", "zlib"):
            others[INFLATING] = partial(_inflate_all, compression, list(saved.rglob("*.snapshot")))
        session.race_scans(f"TensorFlow format read, {compression}", readers, 256, others)
