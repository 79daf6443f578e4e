"""Importing Parquet beside pyarrow rewriting it, and the Arrow stream beside a scan in batches."""

import shutil
from functools import partial
from pathlib import Path

import snapshot_io as sio
from benchmarks.contenders import THREADS, ArrowChat, Parquet, ahead
from benchmarks.data import Workload
from benchmarks.method import Session, drain, sync
from benchmarks.suites import OURS

IMPORT, REWRITE = "Parquet import", "pyarrow rewriting"
STREAM, SCAN = "Arrow stream", "scan"


def _source(session: Session, workload: Workload) -> Path:
    import pyarrow.parquet as pq

    if workload.name != "chat":
        return session.files(Parquet("Parquet", workload)) / "data"
    session.path("chat source").mkdir(exist_ok=True)
    file, (schema, batches) = session.path("chat source") / "data", ArrowChat("Arrow", workload).peeked()
    with pq.ParquetWriter(file, schema, compression="zstd") as writer:
        drain(map(writer.write_batch, batches))
    return file


def _rewrite(source: Path, folder: Path) -> None:
    """One thread reads row groups and another writes them, without the dictionaries that would slow it."""
    import pyarrow.parquet as pq

    folder.mkdir()
    file = pq.ParquetFile(source, memory_map=True)
    groups = (file.read_row_group(number, use_threads=False) for number in range(file.num_row_groups))
    with pq.ParquetWriter(folder / "data", file.schema_arrow, compression="zstd", use_dictionary=False) as writer:
        drain(ahead(writer.write_table, groups, threads=1))
    sync(folder)


def parquet_import(session: Session, workload: Workload) -> None:
    import pyarrow.parquet as pq

    source, paths = _source(session, workload), {name: session.path(f"{IMPORT} {name}") for name in (OURS, REWRITE)}
    runs = {
        OURS: partial(sio.convert, source, paths[OURS], threads=THREADS),
        REWRITE: partial(_rewrite, source, paths[REWRITE]),
    }
    session.race(IMPORT, workload.name, len(workload.elements), runs, lambda name: shutil.rmtree(paths[name], True))
    expected = pq.read_table(source)
    if not expected.equals(sio.open(paths[OURS]).to_arrow()) or not expected.equals(pq.read_table(paths[REWRITE])):
        raise AssertionError(f"a copy of {workload.name} differs from the Parquet file")


def arrow_stream(session: Session, workload: Workload) -> None:
    import pyarrow as pa

    path = session.path(STREAM)
    snap = sio.write(path, workload.elements)
    if workload.name == "chat":
        workload.check(STREAM, pa.table(snap).to_pylist())
    else:
        workload.check_batches(STREAM, map(partial(_as_numpy, workload), pa.RecordBatchReader.from_stream(snap)))
    runs = {
        STREAM: lambda: drain(pa.RecordBatchReader.from_stream(sio.open(path, threads=THREADS))),
        SCAN: lambda: drain(sio.open(path, threads=THREADS).batches(workload.per_mebibyte)),
    }
    session.race(STREAM, workload.name, len(workload.elements), runs)


def _as_numpy(workload: Workload, batch: object) -> dict[str, object]:
    columns = {}
    for key, (_, shape) in workload.fields.items():
        column = batch[key]
        if shape is None:
            columns[key] = column.values.to_numpy(), column.offsets.to_numpy()
            continue
        for _ in shape:
            column = column.flatten()
        columns[key] = column.to_numpy(zero_copy_only=False).reshape(-1, *shape)
    return columns
