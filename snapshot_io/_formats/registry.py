"""The registry of formats, which opens what is at a path with the right one, even if it is damaged or unfinished."""

import contextlib

from snapshot_io._base.errors import (
    CorruptSnapshotError,
    IncompleteSnapshotError,
    Malformed,
    Problem,
    SnapshotError,
    SnapshotNotFoundError,
    UnsupportedError,
)
from snapshot_io._catalog.discovery import find_metadata, never_finalized, runs_with_shards
from snapshot_io._catalog.metadata import (
    METADATA_NAME,
    OUR_RUN,
    NewerFormatError,
    decode_metadata,
    record_in,
    schema_of,
)
from snapshot_io._catalog.runs import RunListing, read_run_marker
from snapshot_io._formats.columnar.format import ColumnarFormat
from snapshot_io._formats.format import Format
from snapshot_io._formats.table import Findings, Salvageable, StoredTable
from snapshot_io._formats.tensorflow.format import TensorFlowFormat
from snapshot_io._proto.snapshot_pb2 import SnapshotMetadataRecord
from snapshot_io._storage.base import Storage

# The first is the default. They are asked in this order whether they recognise a snapshot.
FORMATS: dict[str, Format] = {format.name: format for format in (ColumnarFormat(), TensorFlowFormat())}


def format_of(record: SnapshotMetadataRecord | None) -> Format:
    return next(format for format in FORMATS.values() if format.recognises(record))


def open_table(storage: Storage) -> StoredTable:
    return table_from(*find_metadata(storage))


def table_from(storage: Storage, metadata: bytes) -> StoredTable:
    record = record_in(storage, metadata)
    if record is not None and not record.finalized:
        raise never_finalized(storage)
    return format_of(record).open(storage, metadata, record)


def side_files_of(metadata: bytes) -> dict[str, bytes]:
    """The files that belong beside a snapshot's metadata, if we wrote it and they can be made from it."""
    try:
        record = decode_metadata(metadata, METADATA_NAME)
        format = format_of(record)
        if format.side_file_names and record.HasField("manifest"):
            return format.side_files(schema_of(record, METADATA_NAME))
    except SnapshotError:
        pass
    return {}


def open_damaged(storage: Storage, findings: Findings) -> Salvageable | None:
    """Whatever can be read at a path, which may also be that of a run folder. None if nothing can."""
    try:
        table = open_table(storage)
        assert isinstance(table, Salvageable)
        return table
    except SnapshotNotFoundError:
        parent, run_id = storage.parent() or (storage, "")
        runs = runs_with_shards(parent)
        if run_id not in runs:
            raise
        findings.report(Problem(f"{parent.describe(run_id)} is a run folder, read without the snapshot's metadata."))
        return _from_runs(parent, {run_id: runs[run_id]})
    except NewerFormatError:
        raise
    except (CorruptSnapshotError, IncompleteSnapshotError, UnsupportedError) as error:
        findings.report(error)
    with contextlib.suppress(SnapshotError):
        storage, metadata = find_metadata(storage)
        record = record_in(storage, metadata)
        if (found := format_of(record).open_despite_faults(storage, metadata, record)) is not None:
            return found
    return _from_runs(storage, runs_with_shards(storage))


def _from_runs(storage: Storage, candidates: dict[str, RunListing]) -> Salvageable | None:
    runs = {name: run for name, run in candidates.items() if run.sizes}
    if not runs:
        return None
    # Runs of ours with no marker were committed together, by appends. Failing those, the latest run is the one meant.
    committed = [name for name, run in runs.items() if OUR_RUN.fullmatch(name) and not run.has_marker]
    chosen = committed or [max(runs, key=lambda name: (runs[name].modified, name))]
    try:
        marker = read_run_marker(storage, chosen[-1])
        for format in FORMATS.values():
            if (found := format.open_runs(storage, {name: runs[name] for name in chosen}, marker)) is not None:
                return found
    except NewerFormatError:
        raise
    except (SnapshotError, Malformed):
        pass
    return None
