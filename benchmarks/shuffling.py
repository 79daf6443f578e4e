"""How well a shuffle mixes sorted data and what it fetches, and what the first batch costs on many ranks."""

import json
import statistics
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np

import snapshot_io as sio
from benchmarks.method import Session
from benchmarks.store_server import serving
from snapshot_io._catalog.metadata import METADATA_NAME, decode_metadata, encode_metadata

QUALITY, FIRST_BATCH = "shuffle", "first batch"
CLASSES, BATCH = 1000, 256
SHUFFLES: dict[str, dict[str, Any]] = {"The default": {}, "`segment_bytes=2**20`": {"segment_bytes": 2**20}}
# The ranks of a first stretch of the epoch, if there was one, and then those whose first batch is timed.
STARTS = {"8 ranks": [8], "4,096 ranks": [4096], "From 64 ranks to 63": [64, 63]}
SNAPSHOTS = {"100 GB": ("columnar", 10**11), "100 GB, TensorFlow format": ("tensorflow", 10**11)}
SNAPSHOTS |= {"10 TB": ("columnar", 10**13)}
_MOST_STARTS = 3
_ELEMENT_BYTES, _LABEL_BYTES, _ELEMENTS_IN_SHARD = 1000, 8, 256_000

_MEASURE = """
import json, re, sys, time
from snapshot_io import Loader, open as open_snapshot
path, ranks, state = json.loads(sys.argv[1])
start = time.process_time()
loader = Loader(open_snapshot(path), 32, shuffle=True, rank=5, world_size=ranks)
if state:
    loader.load_state_dict(state)
batches = iter(loader)
assert len(next(batches)["label"]) == 32
seconds = time.process_time() - start
peak = int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024 / 1e6
print(json.dumps([seconds, peak, loader.state_dict()]))
"""


def _write_sorted(path: Path, per_class: int, values: int, **options: Any) -> sio.Snapshot:
    random = np.random.default_rng(0)
    with sio.Writer(path, **options) as writer:
        for label in range(CLASSES):
            data = random.integers(values, size=(per_class, _ELEMENT_BYTES), dtype=np.uint8)
            writer.write_batch({"label": np.full(per_class, label), "data": data})
    return sio.open(path)


def shuffle_quality(session: Session) -> None:
    """Nothing is timed, so one epoch settles each figure."""
    path = session.path("sorted")
    snap = _write_sorted(path, max(1, round(1000 * session.scale)), values=256)
    size, labels = snap.info.stored_bytes, snap.select("label")
    with serving(session.folder.parent) as store:
        for name, options in SHUFFLES.items():
            served = sio.open(f"s3://{session.folder.name}/{path.name}", storage_options=store.options)
            classes = _classes(served.shuffle(0, **options))
            requests, fetched = store.counts()
            if fetched < 0.99 * size:
                raise AssertionError("some requests were not counted")
            figures = {"requests per GB": requests / size * 1e9, "bytes fetched / stored": fetched / size}
            session.record(QUALITY, name, {"classes in a batch": classes} | figures)
    session.record(QUALITY, "`uniform=True`", {"classes in a batch": _classes(labels.shuffle(0, uniform=True))})


def _classes(view: sio.Snapshot) -> float:
    return statistics.mean(len(np.unique(batch["label"])) for batch in view.batches(BATCH, drop_remainder=True))


def repeat_shards(path: Path, times: int) -> None:
    """Make a snapshot of one shard so many times as long, with links to that shard."""
    record = decode_metadata((path / METADATA_NAME).read_bytes(), METADATA_NAME)
    (real,) = record.manifest.shards
    for number in range(1, times):
        shard = record.manifest.shards.add()
        shard.CopyFrom(real)
        shard.name = str(Path(real.name).with_stem(f"{number:08d}"))
        (path / shard.name).hardlink_to(path / real.name)
    record.num_elements *= times
    record.ClearField("crc32c")
    (path / METADATA_NAME).unlink()  # It may be a link too.
    (path / METADATA_NAME).write_bytes(encode_metadata(record))


def _forge(path: Path, format: str, size: float) -> None:
    """One real shard of 256 MB, and links to it."""
    options = {"compression": "snappy", "num_shards": 1} if format == "tensorflow" else {}
    _write_sorted(path, _ELEMENTS_IN_SHARD // CLASSES, values=2, format=format, shard_bytes=2**30, **options)
    repeat_shards(path, max(2, round(size / _ELEMENTS_IN_SHARD / (_ELEMENT_BYTES + _LABEL_BYTES))))


def _start(path: Path, ranks: int, state: Any = None) -> list[Any]:
    command = [sys.executable, "-c", _MEASURE, json.dumps([str(path), ranks, state])]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def first_batch(session: Session) -> None:
    for title, (format, size) in SNAPSHOTS.items():
        path = session.path(title)
        _forge(path, format, size * session.scale)
        figures, peaks = {}, []
        for name, (*earlier, ranks) in STARTS.items():
            state = _start(path, *earlier)[2] if earlier else None
            runs = [_start(path, ranks, state) for _ in range(min(session.repeats, _MOST_STARTS))]
            figures[f"{name}, s of CPU"] = statistics.median(run[0] for run in runs)
            peaks.append(statistics.median(run[1] for run in runs))
        session.record(FIRST_BATCH, title, figures | {"The highest peak, MB": max(peaks)})
        session.clear()
