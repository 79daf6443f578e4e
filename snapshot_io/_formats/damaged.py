"""Opening what `open_table` refuses, for salvage: a run that was never committed, or one whose metadata is lost."""

import contextlib

from snapshot_io._errors import (
    CorruptSnapshotError,
    IncompleteSnapshotError,
    Malformed,
    Problem,
    SnapshotError,
    SnapshotNotFoundError,
    UnsupportedError,
)
from snapshot_io._formats.registry import FORMATS, format_of, open_table
from snapshot_io._formats.salvaging import Findings, Salvageable
from snapshot_io._storage.base import Storage
from snapshot_io._store.discovery import find_metadata, runs_with_shards
from snapshot_io._store.features import NewerFormatError
from snapshot_io._store.metadata import OUR_RUN, record_in
from snapshot_io._store.pending import read_pending
from snapshot_io._store.runs import RunListing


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
    committed = [name for name, run in runs.items() if OUR_RUN.fullmatch(name) and not run.pending]
    chosen = committed or [max(runs, key=lambda name: (runs[name].modified, name))]
    try:
        pending = read_pending(storage, chosen[-1])
        for format in FORMATS.values():
            if (found := format.open_runs(storage, {name: runs[name] for name in chosen}, pending)) is not None:
                return found
    except NewerFormatError:
        raise
    except (SnapshotError, Malformed):
        pass
    return None
