"""What a snapshot of 10 TB costs before any of it is read. Its manifest is forged, and only one shard is real."""

import json
import shutil
import statistics
import subprocess
import sys
from pathlib import Path

import numpy as np

import snapshot_io as sio
from benchmarks.method import Session
from snapshot_io._catalog.metadata import METADATA_NAME, decode_metadata, encode_metadata
from snapshot_io._catalog.runs import shard_name

SHARDS = 40_000
_BLOCKS_IN_SHARD = 256
_ELEMENTS_IN_BLOCK = 1024
_ELEMENT_BYTES = 1024

_MEASURE = """
import json, pickle, re, sys, time
import numpy as np
from snapshot_io import open as open_snapshot, write
action, path = sys.argv[1:]
start, start_cpu = time.perf_counter(), time.process_time()
if action == "append":
    write(path, [np.zeros(1024, np.uint8)], mode="append")
    figures = {"append, s": time.perf_counter() - start}
else:
    snap = open_snapshot(path)
    figures = {"open, s of CPU": time.process_time() - start_cpu}
    figures["open, peak MB"] = int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024 / 1e6
    start_cpu = time.process_time()
    shard = snap.shuffle(0).shard(3, 8)
    figures["shuffle and shard, s of CPU"] = time.process_time() - start_cpu
    figures["pickled shuffled shard, MB"] = len(pickle.dumps(shard)) / 1e6
print(json.dumps(figures))
"""


def forge(path: Path, version: int, num_shards: int = SHARDS) -> None:
    """One real element, and then the entries of shards of 256 MiB that are not there."""
    sio.write(path, [np.zeros(_ELEMENT_BYTES, np.uint8)])
    record = decode_metadata((path / METADATA_NAME).read_bytes(), METADATA_NAME)
    count = _BLOCKS_IN_SHARD * _ELEMENTS_IN_BLOCK
    size = count * _ELEMENT_BYTES
    for number in range(1, num_shards):
        shard = record.manifest.shards.add(name=shard_name(record.run_id, 0, number), raw_bytes=size)
        shard.token, shard.index_crc32c = number, number
        shard.index_offset, shard.stored_bytes = size, size + 200_000
        if version == 1001:
            shard.block_elements.extend([_ELEMENTS_IN_BLOCK] * _BLOCKS_IN_SHARD)
        else:
            shard.num_elements, shard.index_body_bytes = count, 190_000
    if version == 1001:
        first = record.manifest.shards[0]
        first.num_elements, first.block_elements[:] = 0, [1]
    record.version, record.num_elements = version, 1 + (num_shards - 1) * count
    record.ClearField("crc32c")
    (path / METADATA_NAME).write_bytes(encode_metadata(record))


def _measure(action: str, path: Path) -> dict[str, float]:
    command = [sys.executable, "-c", _MEASURE, action, str(path)]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def scale(session: Session) -> None:
    forged, path = session.path("forged"), session.path("scale")
    for version in (1002, 1001):
        forge(forged, version, max(2, round(SHARDS * session.scale)))
        runs = []
        for _ in range(session.repeats):
            shutil.copytree(forged, path)
            runs.append(_measure("open", path) | _measure("append", path))
            shutil.rmtree(path)
        figures = {name: statistics.median(run[name] for run in runs) for name in runs[0]}
        session.record("10 TB", str(version), {"metadata, MB": (forged / METADATA_NAME).stat().st_size / 1e6} | figures)
        shutil.rmtree(forged)
