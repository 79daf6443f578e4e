"""Importing CSV beside pyarrow turning the same file into Parquet."""

import csv
import shutil
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import snapshot_io as sio
from benchmarks.contenders import THREADS, ahead
from benchmarks.data import Workload
from benchmarks.method import Session, drain, sync
from benchmarks.suites import OURS

WORKLOADS = ["rows", "embeddings", "chat"]
IMPORT, WHOLE, STREAMED, BEST = "CSV import", "pyarrow, whole", "pyarrow, streamed", "pyarrow's best"
_WIDE_ROWS = 3_000  # As text, each takes 9 KB.


def _rows(workload: Workload) -> Iterator[dict[str, Any]]:
    """Each number of a vector has a column, and each message of a chat a row."""
    for element in workload.elements[: _WIDE_ROWS if workload.name == "embeddings" else None]:
        if workload.name == "chat":
            yield from ({"id": element["id"], **turn, "score": element["score"]} for turn in element["messages"])
        else:
            *scalars, (_, vector) = element.items()
            yield dict(scalars) | {f"x{number}": value for number, value in enumerate(vector)}


def write_csv(rows: Iterable[dict[str, Any]], file: Path) -> None:
    with file.open("w", encoding="utf-8", newline="") as stream:
        writer = csv.writer(stream, lineterminator="\n")
        for number, row in enumerate(rows):
            writer.writerows([row.values()] if number else [row, row.values()])


def _to_parquet(file: Path, folder: Path, has_line_breaks: bool, streams: bool) -> None:
    """Without the dictionaries that would slow it. In a stream, one thread writes while the others read."""
    import pyarrow.parquet as pq
    from pyarrow import csv as arrow_csv

    folder.mkdir()
    options = {
        "read_options": arrow_csv.ReadOptions(block_size=4 << 20),
        "parse_options": arrow_csv.ParseOptions(newlines_in_values=has_line_breaks),
        "convert_options": arrow_csv.ConvertOptions(strings_can_be_null=True, null_values=[""]),
    }
    source = arrow_csv.open_csv(file, **options) if streams else arrow_csv.read_csv(file, **options)
    with pq.ParquetWriter(folder / "data", source.schema, compression="zstd", use_dictionary=False) as writer:
        drain(ahead(writer.write, source if streams else [source], threads=1))
    sync(folder)


def csv_import(session: Session, workload: Workload) -> None:
    import pyarrow.parquet as pq

    session.path("csv source").mkdir()
    write_csv(_rows(workload), file := session.path("csv source") / "data.csv")
    paths = {name: session.path(f"{IMPORT} {name}") for name in (OURS, WHOLE, STREAMED)}
    runs = {OURS: partial(sio.convert, file, paths[OURS], threads=THREADS)}
    for name in (WHOLE, STREAMED):
        runs[name] = partial(_to_parquet, file, paths[name], workload.name == "chat", streams=name == STREAMED)
    count = len(runs[OURS]())
    session.race(IMPORT, workload.name, count, runs, lambda name: shutil.rmtree(paths[name], True))
    speeds = session.results[IMPORT][workload.name]
    session.record(IMPORT, workload.name, {BEST: max(speeds[WHOLE], speeds[STREAMED])})
    expected = pq.read_table(paths[WHOLE])
    if not expected.equals(sio.open(paths[OURS]).to_arrow().cast(expected.schema)):
        raise AssertionError(f"{workload.name} differs from what pyarrow reads in the CSV file")
