"""RevisionRun: a commit that makes its revision from stored shards and a few new ones, as `revise` and `compact` do."""

from collections.abc import Sequence
from contextlib import closing
from types import TracebackType

from snapshot_io._arrow.origins import Origins, OriginTracker
from snapshot_io._catalog.commit import Commit
from snapshot_io._catalog.deletions import Deletions
from snapshot_io._catalog.discovery import find_metadata
from snapshot_io._catalog.history import History
from snapshot_io._catalog.metadata import FRAGMENTS, check_changeable, length_of, order_bytes_of, revision_id
from snapshot_io._catalog.runs import LEAST_PART_FOLDER, RunMarker
from snapshot_io._formats.columnar.fragments import Fragment, store_fragments
from snapshot_io._formats.format import Layout
from snapshot_io._formats.listed_table import ListedTable
from snapshot_io._formats.registry import side_files_of, table_from
from snapshot_io._proto.snapshot_pb2 import Shard, SnapshotMetadataRecord
from snapshot_io._schema.schema import Schema
from snapshot_io._storage.base import Storage
from snapshot_io._views.snapshot import Snapshot
from snapshot_io._views.value_scan import ValueScanner
from snapshot_io._views.view import View
from snapshot_io._write.options import Options, Progress
from snapshot_io._write.run import finish_record, opened_result
from snapshot_io._write.shard_writer import ShardWriter, write_chunk


class RevisionRun:
    """One such commit, from its claim on the path. `latest` is the revision that it follows."""

    def __init__(self, storage: Storage, options: Options, action: str) -> None:
        # Asked before the lock too, which would make a folder that isn't there.
        storage, metadata = find_metadata(storage)
        History.required(storage, metadata)
        self.storage, self._action = storage, action
        self._commit = Commit(storage, side_files_of)
        self._num_writers = self._written = 0
        try:
            self.history = History.required(storage, self._commit.previous or find_metadata(storage)[1])
            check_changeable(self.history.record.manifest.features, storage.root)
            storage.check_can_swap()
            latest = table_from(storage, self.history.metadata or b"")
            assert isinstance(latest, ListedTable)
            self.latest = latest
            self.options = options.inheriting(Layout.stored_in(latest.record.manifest))
            self.progress = Progress(options.progress, action)
        except BaseException:
            self._commit.abandon(for_resuming=False)
            raise

    def __enter__(self) -> "RevisionRun":
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self.progress.close()
        self._commit.abandon(for_resuming=False)

    def write(self, view: View) -> tuple[list[Shard], Schema]:
        """Copy a view into new shards, of which there is at least one. Their schema is returned too."""
        commit, options, schema = self._commit, self.options, view.projection.schema
        if not self._num_writers:
            # A marker with a schema is never resumed.
            replaces = revision_id(commit.previous)
            commit.write_marker(RunMarker(options.format.name, "", replaces, True, "{}", schema.to_json()))
        folder, self._num_writers = LEAST_PART_FOLDER + self._num_writers, self._num_writers + 1
        writer = ShardWriter(self.storage, commit.run_id, options, schema, scanner=ValueScanner([view]), folder=folder)
        with closing(writer), closing(view.chunks()) as chunks:
            for chunk in chunks:
                write_chunk(writer, schema, chunk)
                self._written += chunk.size
                self.progress.report(self._written)
            return writer.finish_shards(at_least_one=True), writer.schema or schema

    def record(
        self, base: ListedTable, fragments: Sequence[Fragment], gaps: Deletions, schema: Schema, origins: Origins
    ) -> SnapshotMetadataRecord:
        """The record of a revision that is made from `base`, and has its metadata."""
        record = SnapshotMetadataRecord()
        record.CopyFrom(base.record)
        manifest = record.manifest
        for name in ("shards", "fragments", "deletions", "revision", "resumable", "resumes_from"):
            manifest.ClearField(name)
        manifest.features.to_read[:] = [name for name in manifest.features.to_read if name != FRAGMENTS]
        store_fragments(manifest, fragments, gaps)
        finish_record(record, self.options.format, schema, self._commit.run_id)
        tracker = OriginTracker()
        tracker.note(origins, length_of(record))
        manifest.arrow_columns = tracker.to_json(length_of(record))
        revision = manifest.revision
        revision.action, revision.message = self._action, self.options.message
        revision.base.CopyFrom(base.base)
        if length_of(record) == base.length():
            revision.raw_bytes = order_bytes_of(base.record)
        return record

    def commit(self, record: SnapshotMetadataRecord, base: ListedTable) -> Snapshot:
        self._commit.refuse_missing(record.manifest.shards)
        metadata = self._commit.publish(record, rests_on=base.revision or 0)
        return opened_result(self._commit, metadata, self.options.threads)
