"""The registry of formats, which opens what is at a path with the right one, even if it is damaged or unfinished."""

import contextlib

from snapshot_io._base.errors import (
    IncompleteSnapshotError,
    Malformed,
    Problem,
    SnapshotError,
    SnapshotNotFoundError,
    UnsupportedError,
)
from snapshot_io._base.limits import MAX_METADATA_BYTES
from snapshot_io._catalog.discovery import find_metadata, never_finalized, runs_with_shards
from snapshot_io._catalog.history import History, backups_in
from snapshot_io._catalog.metadata import (
    METADATA_NAME,
    OUR_RUN,
    NewerFormatError,
    decode_metadata,
    read_metadata,
    record_in,
    schema_of,
)
from snapshot_io._catalog.runs import RunListing, read_run_marker
from snapshot_io._formats.columnar.format import ColumnarFormat
from snapshot_io._formats.format import Format
from snapshot_io._formats.listed_table import ListedTable
from snapshot_io._formats.table import Findings, Salvageable, StoredTable
from snapshot_io._formats.tensorflow.format import TensorFlowFormat
from snapshot_io._proto.snapshot_pb2 import SnapshotMetadataRecord
from snapshot_io._storage.base import Storage

# The first is the default. They are asked in this order whether they recognise a snapshot.
FORMATS: dict[str, Format] = {format.name: format for format in (ColumnarFormat(), TensorFlowFormat())}


def format_of(record: SnapshotMetadataRecord | None) -> Format:
    return next(format for format in FORMATS.values() if format.recognises(record))


def open_table(storage: Storage, revision: int | str | None = None) -> StoredTable:
    """The table holds its revision, where that can be done."""
    while True:
        folder, latest = find_metadata(storage)
        if revision is None:
            table = table_from(folder, latest)
        else:
            history = History.required(folder, latest)
            try:
                table = table_from(folder, history.metadata_of(history.find(revision)))
            except IncompleteSnapshotError:
                if read_metadata(folder) == latest:
                    raise
                continue
            assert isinstance(table, ListedTable)
            table.latest = history.fingerprint
        # A removal that began before the hold shows in the metadata.
        if not (table.hold() or folder.can_lock) or read_metadata(folder) == latest:
            return table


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


def open_damaged(storage: Storage, findings: Findings, revision: int | str | None = None) -> Salvageable | None:
    """Whatever can be read at a path, which may also be that of a run folder. None if nothing can."""
    try:
        table = open_table(storage, revision)
        assert isinstance(table, Salvageable)
        return table
    except SnapshotError as error:
        # Only sound metadata says what a revision is.
        if revision is not None or isinstance(error, NewerFormatError):
            raise
        if not isinstance(error, SnapshotNotFoundError):
            findings.report(error)
            return _despite_faults(storage, findings)
        parent, run_id = storage.parent() or (storage, "")
        runs = runs_with_shards(parent)
        if run_id not in runs:
            raise
        if backups_in(parent) and not runs[run_id].has_marker:
            what = (
                f"{storage.root} is a run of a revised snapshot, so by itself it may give elements that were deleted."
            )
            raise UnsupportedError(Problem(what, f"Pass the snapshot's folder: {parent.root}")) from None
        findings.report(Problem(f"{parent.describe(run_id)} is a run folder, read without the snapshot's metadata."))
        return _from_runs(parent, {run_id: runs[run_id]})


def _despite_faults(storage: Storage, findings: Findings) -> Salvageable | None:
    if backups := backups_in(storage):
        return _from_backup(storage, backups[-1], findings)
    with contextlib.suppress(SnapshotError):
        storage, metadata = find_metadata(storage)
        record = record_in(storage, metadata)
        if (found := format_of(record).open_despite_faults(storage, metadata, record)) is not None:
            return found
    return _from_runs(storage, runs_with_shards(storage))


def _from_backup(storage: Storage, name: str, findings: Findings) -> Salvageable | None:
    """The runs of a revised snapshot don't say which elements were deleted, so nothing else will do."""
    try:
        metadata = storage.read_small(name, MAX_METADATA_BYTES) or b""
        decode_metadata(metadata, storage.describe(name))
        table = table_from(storage, metadata)
    except NewerFormatError:
        raise
    except SnapshotError as error:
        findings.report(error)
        return None
    if not isinstance(table, ListedTable):
        return None
    findings.notes.append(
        f"Revision {table.revision} is read from the backup of its metadata, {storage.describe(name)}."
    )
    return table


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
