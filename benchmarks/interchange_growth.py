"""The peak memory of imports and exports at ten times the size. Each is measured in a fresh process."""

import io
import shutil
import subprocess
import sys
import tarfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

import snapshot_io as sio
from benchmarks.csv_import import write_csv
from benchmarks.method import Session
from snapshot_io._ops import bench

MEASURE = "interchange in peak MiB"
SMALL, LARGE = "40,000 elements", "400,000 elements"
_COUNTS = {SMALL: 40_000, LARGE: 400_000}
_DISTINCT = 5000

_RUN = """
import re, sys
import snapshot_io as sio
action, source, target, source_format = sys.argv[1:]
if action == "export":
    sio.export(source, target)
elif source.endswith(".h5"):
    import h5py
    sio.write(target, h5py.File(source))
elif source.endswith(".mapped"):
    import numpy as np
    sio.write(target, {"ids": np.load(source, mmap_mode="r")})
else:
    sio.convert(source, target, source_format=source_format or None)
print(int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) / 1024)
"""


class Case(NamedTuple):
    """`make` writes a snapshot's elements to a path, for a format that `export` doesn't write."""

    file_name: str
    make: Callable[[sio.Snapshot, Path], None] | None = None
    source_format: str = ""


def _one_array(snap: sio.Snapshot, file: Path) -> None:
    sio.export(snap, lines := file.with_suffix(".jsonl"))
    with lines.open("rb") as source, file.open("wb") as target:
        for number, line in enumerate(source):
            target.write((b"," if number else b"[") + line.rstrip())
        target.write(b"]")
    lines.unlink()


def _tar(snap: sio.Snapshot, file: Path) -> None:
    with tarfile.open(file, "w") as tar:
        for element in snap:
            for ending, data in (("ids", element["ids"].tobytes()), ("txt", element["text"].encode())):
                info = tarfile.TarInfo(f"{element['id']}.{ending}")
                info.size = len(data)
                tar.addfile(info, io.BytesIO(data))


def _one_row_group(snap: sio.Snapshot, file: Path) -> None:
    import pyarrow.parquet as pq

    pq.write_table(snap.to_arrow(), file, row_group_size=len(snap))


def _arrow_stream(snap: sio.Snapshot, file: Path) -> None:
    import pyarrow as pa

    reader = pa.RecordBatchReader.from_stream(snap)
    with pa.ipc.new_stream(str(file), reader.schema) as writer:
        for batch in reader:
            writer.write_batch(batch)


def _csv(snap: sio.Snapshot, file: Path) -> None:
    write_csv(snap.select("id", "text"), file)


def _text(snap: sio.Snapshot, file: Path) -> None:
    with file.open("w", encoding="utf-8") as lines:
        lines.writelines(element["text"].replace("\n", " ") + "\n" for element in snap.select("text"))


def _arrays(snap: sio.Snapshot, file: Path) -> None:
    ids = np.concatenate([batch["ids"].to_padded(0, length=512) for batch in snap.select("ids").batches(4096)])
    if file.suffix == ".h5":
        import h5py

        with h5py.File(file, "w") as group:
            group.create_dataset("ids", data=ids, chunks=(min(256, len(ids)), 128))
    elif file.suffix == ".safetensors":
        from safetensors.numpy import save_file

        save_file({"ids": ids}, file)
    else:
        with file.open("wb") as stream:
            (np.savez if file.suffix == ".npz" else np.save)(stream, ids)


CASES = {
    "TFRecord": Case("data.tfrecord"),
    "TFRecord, gzip": Case("data.tfrecord.gz"),
    "Parquet": Case("data.parquet"),
    "Parquet, one row group": Case("group.parquet", _one_row_group),
    "Arrow": Case("data.arrow", _arrow_stream),
    "tar": Case("data.tar", _tar),
    "JSON Lines": Case("data.jsonl"),
    "JSON Lines, gzip": Case("data.jsonl.gz"),
    "one JSON array": Case("data.json", _one_array),
    "CSV": Case("data.csv", _csv),
    "text": Case("data.txt", _text),
    ".npz": Case("data.npz", _arrays),
    "safetensors": Case("data.safetensors", _arrays),
    "a memory map": Case("data.mapped", _arrays),
    "h5py": Case("data.h5", _arrays),
}


def _peak(action: str, source: Path, target: Path, source_format: str = "") -> float:
    return float(subprocess.check_output([sys.executable, "-c", _RUN, action, source, target, source_format]))


def interchange_growth(session: Session) -> None:
    """The elements are an id, a vector of tokens and their text, or as much of that as a format holds."""
    windows = [{"ids": each["ids"], "text": each["text"].decode(errors="replace")} for each in bench.tokens(_DISTINCT)]
    source, folder = session.path("interchange source"), session.path("interchange files")
    for label, full_count in _COUNTS.items():
        count = max(1, round(full_count * session.scale))
        snap = sio.write(source, ({"id": i, **windows[i % _DISTINCT]} for i in range(count)), mode="overwrite")
        for name, case in CASES.items():
            folder.mkdir()
            file, copy = folder / case.file_name, folder / "snap"
            if case.make is None:
                session.record(MEASURE, f"export, {name}", {label: _peak("export", source, file)})
            else:
                case.make(snap, file)
            session.record(MEASURE, f"import, {name}", {label: _peak("import", file, copy, case.source_format)})
            if len(sio.open(copy)) != count:
                raise AssertionError(f"{name} has lost elements")
            shutil.rmtree(folder)
