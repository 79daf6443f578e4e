"""Opening what `discovery` refuses, for salvage: a run that was never committed, or one whose metadata is lost."""

from collections.abc import Iterator, Sequence

from snapshot_io._errors import (
    CorruptSnapshotError,
    IncompleteSnapshotError,
    Malformed,
    SnapshotError,
    SnapshotNotFoundError,
    SpecError,
    UnsupportedError,
)
from snapshot_io._formats.columnar.salvage import find_summary, salvage_shard
from snapshot_io._formats.discovery import find_metadata, open_source, runs_with_shards
from snapshot_io._formats.interface import Findings, Gap, Salvageable
from snapshot_io._formats.metadata import METADATA_NAME, OUR_RUN, TENSORFLOW_VERSION, decode_metadata, is_distributed
from snapshot_io._formats.pending import read_pending
from snapshot_io._formats.runs import RunListing
from snapshot_io._formats.tensorflow.layouts import read_layout
from snapshot_io._formats.tensorflow.scanned_source import ScannedSource
from snapshot_io._proto.snapshot_pb2 import SnapshotMetadataRecord
from snapshot_io._storage.base import Storage
from snapshot_io._values.columns import Chunk
from snapshot_io._values.schema import Schema


def open_damaged(storage: Storage, findings: Findings) -> Salvageable | None:
    """Whatever can be read at a path, which may also be that of a run folder. None if nothing can."""
    try:
        return open_source(storage)
    except SnapshotNotFoundError:
        step = storage.parent()
        if step is None or step[1] not in (runs := runs_with_shards(step[0])):
            raise
        storage, runs = step[0], {step[1]: runs[step[1]]}
        findings.report(f"{storage.describe(step[1])} is a run folder, read without the snapshot's metadata.")
    except (CorruptSnapshotError, IncompleteSnapshotError, UnsupportedError) as error:
        findings.report(error)
        try:
            storage, metadata = find_metadata(storage)
            record = None if is_distributed(metadata) else decode_metadata(metadata, storage.describe(METADATA_NAME))
            if record is None or not record.HasField("manifest"):
                return ScannedSource(storage, read_layout(storage, metadata, record), despite_faults=True)
        except SnapshotError:
            pass
        runs = runs_with_shards(storage)
    try:
        return _from_runs(storage, {name: run for name, run in runs.items() if run.sizes})
    except (SnapshotError, Malformed):
        return None


def _from_runs(storage: Storage, runs: dict[str, RunListing]) -> Salvageable | None:
    if not runs:
        return None
    # Runs of ours with no marker were committed together, by appends. Failing those, the latest run is the one meant.
    committed = [name for name, run in runs.items() if OUR_RUN.fullmatch(name) and not run.pending]
    chosen = committed or [max(runs, key=lambda name: (runs[name].modified, name))]
    pending = read_pending(storage, chosen[-1])
    names = [name for run_id in chosen for name in runs[run_id].sizes]
    summaries = [] if pending and pending.format != "columnar" else [find_summary(storage, name) for name in names]
    if any(summaries):
        return _Orphans(storage, names, [summary for summary in summaries if summary])
    legacy = None in runs[chosen[-1]].folders
    layout = read_layout(
        storage, b"", SnapshotMetadataRecord(run_id=chosen[-1], version=0 if legacy else TENSORFLOW_VERSION)
    )
    if pending and pending.schema:
        layout.schema = Schema.from_json(pending.schema)
    source = ScannedSource(storage, layout, despite_faults=True)
    source.metadata_json = pending.metadata if pending else "{}"
    return source if source.outline.fields else None


class _Orphans(Salvageable):
    """Columnar shards that no manifest lists."""

    def __init__(self, storage: Storage, names: Sequence[str], summaries: list[tuple[Schema, str]]) -> None:
        self.storage = storage
        self.stated_length = None
        self._names = names
        schema, self.metadata_json = next((s for s in reversed(summaries) if s[0].fields), summaries[-1])
        for other, _ in summaries:
            try:
                schema = schema.joined(other, "A shard") if other.fields else schema
            except SpecError:
                raise UnsupportedError("The shards are those of different snapshots") from None
        self.outline = schema.admitted()

    def salvage(self, findings: Findings, threads: int) -> Iterator[Chunk | Gap]:
        expected = None
        for name in self._names:
            folder, _, file = name.rpartition("/")
            number = int(file.partition(".")[0])
            if (folder, number) != expected and number:
                findings.report(f"A shard is missing before {self.storage.describe(name)}.")
                yield Gap(None)
            expected = folder, number + 1
            yield from salvage_shard(self.storage, name, None, self.outline, findings, threads)
