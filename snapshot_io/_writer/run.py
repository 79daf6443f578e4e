"""Run: one write's folder of shards, with what it starts from and the metadata that commits it."""

import dataclasses
import time
from collections.abc import Collection, Sequence

from snapshot_io._errors import Problem, SnapshotError, SnapshotExistsError
from snapshot_io._formats.format import GrowingFormat
from snapshot_io._formats.registry import side_files_of, table_from
from snapshot_io._proto.snapshot_pb2 import Shard, SnapshotMetadataRecord
from snapshot_io._storage.base import Storage
from snapshot_io._store.commit import Commit
from snapshot_io._store.discovery import pipeline_folders
from snapshot_io._store.metadata import drop_block_counts, elements_in, encode_metadata, fingerprint_of, read_metadata
from snapshot_io._store.pending import Pending
from snapshot_io._store.runs import RunListing, remove_run
from snapshot_io._types.field_type import FieldType
from snapshot_io._types.nests import Path
from snapshot_io._types.schema import Schema
from snapshot_io._types.tabular.origins import OriginTally, origins_for, origins_from_json
from snapshot_io._views.examining import Examiner
from snapshot_io._views.snapshot import Snapshot
from snapshot_io._views.view import View
from snapshot_io._writer.carrying_on import bound, find_start, remove_unfinished_shards
from snapshot_io._writer.options import Options
from snapshot_io._writer.unused_hints import warn_of_unused_hints


class Run:
    """`shards` and `schema` start as those of the elements that the run carries on from, if there are any."""

    def __init__(self, storage: Storage, options: Options) -> None:
        if storage.is_file():
            raise SnapshotExistsError(f"{storage.root} is a file, and a snapshot is a folder. Choose another path.")
        # Asked before the lock too, so that the answer doesn't depend on write access or on another writer.
        _refuse_existing(storage, options.mode, read_metadata(storage))
        self.storage = storage
        self.resumable = options.mode == "resume"
        self.build_started: float | None = None
        self._commit = Commit(storage, side_files_of)
        try:
            _refuse_existing(storage, options.mode, self._commit.previous)
            if self._commit.previous is not None:
                storage.check_can_swap()
            start = find_start(storage, options, self._commit.previous)
            self.options, self.schema, self.shards = start.options, start.schema, start.shards
            self.graph_hash, self.first_file, self.appends = start.graph_hash, start.first_file, start.appends
            self._inherited, self.source = start.record, start.source
            self.found_schema, self.appended_to = start.schema, start.appended_to
            self.origins = OriginTally()
            if start.schema is not None and start.record.num_elements:
                stored = origins_from_json(start.record.manifest.arrow_columns)
                self.origins.note(origins_for(start.schema.root, stored), start.record.num_elements)
            self.schema = bound(self.schema, options, self.examiner, storage)
            if start.resumed_run is not None:
                remove_unfinished_shards(storage, start.resumed_run, start.first_file)
                self._commit.run_id = start.resumed_run
            elif options.format.shards_hold_schema:
                self.mark_pending()
        except BaseException:
            self.abandon()
            raise

    @property
    def id(self) -> str:
        return self._commit.run_id

    @property
    def num_elements(self) -> int:
        return elements_in(self.shards)

    def stored_views(self) -> list[View]:
        """The elements that the run carries on from, if some of their values have not been observed."""
        if self.schema is None or not self.shards or self.schema.root.examined() is self.schema.root:
            return []
        return [self.stored()]

    def stored(self) -> View:
        """The elements that the run carries on from, of which there are some."""
        assert self.schema is not None
        return View.whole(table_from(self.storage, self._metadata_for(self.shards, self.schema)), self.options.threads)

    def bind(self, schema: Schema | None, hints: dict[Path, FieldType]) -> None:
        """Take another spec or other hints, before anything is written."""
        self.options = dataclasses.replace(self.options, schema=schema, hints=hints)
        self.schema = bound(self.found_schema, self.options, self.examiner, self.storage)

    def anew(self, options: Options) -> "Run":
        """Drop this run with all its shards, and begin another with the same aim."""
        self.abandon()
        mode = "append" if self.appends else "create" if self._commit.previous is None else "overwrite"
        run = Run(self.storage, dataclasses.replace(options, mode=mode))
        run.options, run.resumable = dataclasses.replace(run.options, mode=options.mode), self.resumable
        if self.appends:  # The marker says where in the snapshot the source starts.
            run.source = self.source
        remove_run(self.storage, self.id)
        return run

    def examiner(self) -> Examiner:
        return Examiner(self.stored_views())

    def mark_pending(self, schema: Schema | None = None) -> None:
        pending = Pending(
            format=self.options.format.name,
            compression=self.options.sink.compression,
            replaces=fingerprint_of(self._commit.previous),
            appends=self.appends,
            metadata=self.options.sink.metadata_json,
            schema=schema.to_json() if schema else "",
            source=self.source,
        )
        self._commit.mark_pending(pending)

    def commit(
        self, new_shards: Sequence[Shard], schema: Schema | None, unmet_hints: Collection[Path] = ()
    ) -> Snapshot:
        """Publish the shards taken over and `new_shards`, all of which are durable, and clear up."""
        shards = [*self.shards, *new_shards]
        metadata = self._metadata_for(shards, self.options.format.stored_schema(schema or Schema(None)))
        self._commit.publish(metadata, shards, self._previous_files())
        # It is opened first, since a cache may evict it as soon as the lock is released.
        table = table_from(self.storage, metadata)
        self._commit.release()
        if self.options.hints and schema is not None and shards:
            warn_of_unused_hints(self.options.hints, schema, unmet_hints)
        return Snapshot(View.whole(table, self.options.threads))

    def _metadata_for(self, shards: list[Shard], schema: Schema) -> bytes:
        format, sink = self.options.format, self.options.sink
        # Starting from the metadata that is appended to keeps the fields that only a later release knows.
        record = SnapshotMetadataRecord()
        record.CopyFrom(self._inherited)
        record.ClearField("crc32c")
        manifest = record.manifest
        manifest.schema = schema.to_json()
        manifest.metadata = sink.metadata_json
        manifest.arrow_columns = self.origins.to_json(elements_in(shards))
        manifest.compression = sink.compression
        manifest.resumable = self.options.mode == "resume"
        manifest.shards.extend(shards[len(manifest.shards) :])
        if isinstance(format, GrowingFormat):
            drop_block_counts(manifest.shards)
            named = manifest.features.to_read
            named.extend([name for name in format.features if name not in named])
        manifest.ClearField("build_seconds")
        if self.build_started is not None:
            manifest.build_seconds = time.monotonic() - self.build_started
        record.graph_hash = self.graph_hash
        # TensorFlow refuses a version by name only if this folder holds a shard.
        record.run_id = shards[-1].name.partition("/")[0] if shards else self.id
        record.creation_timestamp = time.time_ns() // 1000
        record.version = format.version
        record.dtype[:] = format.dtype_codes(schema)
        record.num_elements = elements_in(shards)
        record.finalized = True
        return encode_metadata(record)

    def _previous_files(self) -> list[str]:
        previous = self._commit.previous
        if self.appends:
            return []
        try:
            return [] if previous is None else table_from(self.storage, previous).files()
        except SnapshotError:
            return []

    def abandon(self) -> None:
        """Publish nothing more, and remove the run unless a resume or the committed snapshot needs it."""
        self._commit.abandon(keep_run=lambda: self.resumable and bool(RunListing(self.storage, self.id).sizes))


def _refuse_existing(storage: Storage, mode: str, metadata: bytes | None) -> None:
    if metadata is not None:
        is_refused = mode == "create"
    else:
        # What Dataset.snapshot wrote lies a folder further down, and can't be added to.
        is_refused = mode != "overwrite" and bool(pipeline_folders(storage))
    if is_refused:
        problem = Problem(
            f"There is already a snapshot at {storage.root}.",
            'Pass mode="overwrite" to replace it, or choose another path.',
            "Pass --overwrite to replace it, or choose another path.",
        )
        raise SnapshotExistsError(problem)
