"""A run: one writer's claim on a path, from taking the lock to the commit or to giving up."""

import contextlib
import dataclasses
import time
from collections.abc import Sequence
from functools import partial
from itertools import count, takewhile

from snapshot_io._errors import Malformed, SnapshotError, SnapshotExistsError, SpecError, corrupt
from snapshot_io._formats.columnar.salvage import checked_bytes, describe_finished
from snapshot_io._formats.columnar.source import ColumnarSource
from snapshot_io._formats.commit import Commit
from snapshot_io._formats.discovery import pipeline_folders, side_files_of, source_from
from snapshot_io._formats.metadata import (
    COLUMNAR_VERSION,
    TENSORFLOW_VERSION,
    elements_in,
    encode_metadata,
    fingerprint_of,
    read_metadata,
)
from snapshot_io._formats.pending import Pending, our_runs, read_pending
from snapshot_io._formats.runs import RunListing, shard_name
from snapshot_io._proto.snapshot_pb2 import Manifest, Shard, SnapshotMetadataRecord
from snapshot_io._reader.snapshot import Snapshot, snapshot_of
from snapshot_io._storage.base import Storage
from snapshot_io._threads import run_ahead
from snapshot_io._values import dtypes
from snapshot_io._values.schema import Schema
from snapshot_io._writer.options import Options, UnsupportedOptionError


class Run:
    """`shards` and `schema` start as those of the elements that the run carries on from, if there are any."""

    def __init__(self, storage: Storage, options: Options) -> None:
        self.storage = storage
        self.options = options
        self.shards: list[Shard] = []
        self.schema = options.schema
        self.first_file = 0
        self.resumable = options.mode == "resume"
        self.graph_hash = ""
        self.build_started: float | None = None
        self._appends = False
        if storage.is_file():
            raise SnapshotExistsError(f"{storage.root} is a file, and a snapshot is a folder. Choose another path.")
        self._refuse_existing(read_metadata(storage))
        self._commit = Commit(storage, side_files_of)
        self._previous = self._commit.previous
        try:
            self._refuse_existing(self._previous)
            if options.mode in ("append", "resume") and self._carry_on():
                return
            if options.format == "columnar":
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

    def mark_pending(self, schema: Schema | None = None) -> None:
        format, sink, replaces = self.options.format, self.options.sink, fingerprint_of(self._previous)
        described = schema.to_json() if schema else ""
        pending = Pending(format, sink.compression, replaces, self._appends, sink.metadata_json, described)
        self._commit.mark_pending(pending)

    def _refuse_existing(self, metadata: bytes | None) -> None:
        mode = self.options.mode
        if mode == "create" if metadata is not None else mode != "overwrite" and pipeline_folders(self.storage):
            raise SnapshotExistsError(
                f'There is already a snapshot at {self.storage.root}. Pass mode="overwrite" to replace it, '
                "or choose another path."
            )

    def _carry_on(self) -> bool:
        """Take over what is committed, and for a resume an interrupted run. True if there was such a run."""
        interrupted = self._interrupted_run() if self.options.mode == "resume" else None
        self._appends = self._previous is not None and (interrupted is None or interrupted[1].appends)
        if self._previous is not None and self._appends:
            base = source_from(self.storage, self._previous)
            if not isinstance(base, ColumnarSource):
                raise UnsupportedOptionError(
                    f"{self.storage.root} is in the TensorFlow format, which can't {self.options.mode}. "
                    "`convert` it to the columnar format first."
                )
            # Its elements may have nothing to do with the producer's, whose first ones would then be skipped.
            if self.options.mode == "resume" and interrupted is None and not base.record.manifest.resumable:
                raise SnapshotExistsError(
                    f"{self.storage.root} holds a finished snapshot, and no interrupted write to resume. "
                    'Pass mode="append" to add to it, or mode="overwrite" to replace it.'
                )
            self.graph_hash = base.record.graph_hash
            self._inherit(base.record.manifest.compression, base.metadata_json)
            self._take_over(base.shards, base.outline)
        if interrupted is not None:
            self._commit.run_id, pending = interrupted
            self._inherit(pending.compression, pending.metadata)
            self._take_over_finished_shards()
        return interrupted is not None

    def _interrupted_run(self) -> tuple[str, Pending] | None:
        """The latest of the runs that started from what is committed now."""
        runs = [(run_id, read_pending(self.storage, run_id)) for run_id in our_runs(self.storage)]
        fingerprint = fingerprint_of(self._previous)
        usable = [(run_id, p) for run_id, p in runs if p and (p.format, p.replaces) == ("columnar", fingerprint)]
        return usable[-1] if usable else None

    def _inherit(self, compression: str, metadata_json: str) -> None:
        sink = self.options.sink
        if not self.options.compression_given and compression == "none":
            sink = sink._replace(compression=compression)
        if not self.options.metadata_given:
            sink = sink._replace(metadata_json=metadata_json)
        self.options = dataclasses.replace(self.options, sink=sink)

    def _take_over(self, shards: Sequence[Shard], schema: Schema) -> None:
        self.shards += shards
        if schema.declared or any(shard.block_elements for shard in shards):
            given = self.options.schema
            self.schema = Schema(schema.joined(given, "What is written").spec, True) if given else schema
            if given and self.schema.fields != given.fields:
                raise SpecError(f"The spec {given.spec} doesn't fit {self.storage.root}, which has {schema.spec}.")

    def _take_over_finished_shards(self) -> None:
        listing = RunListing(self.storage, self.id)
        names = list(takewhile(listing.sizes.__contains__, (shard_name(self.id, 0, number) for number in count())))
        tasks = (partial(describe_finished, self.storage, name) for name in names)
        finished: list[Shard] = []
        schemas = ["", ""]  # Of the last two shards.
        with contextlib.closing(run_ahead(tasks, self.storage.parallel_reads)) as results:
            for described in results:
                if described is None:
                    break
                finished.append(described[0])
                schemas = [schemas[-1], described[1].schema]
        if finished and len(finished) == len(names):
            # No later file was begun, so a power cut may have come before all of this one was on the disk.
            try:
                for _ in checked_bytes(self.storage, finished[-1]):
                    pass
            except SnapshotError:
                finished.pop()
                schemas.pop()
        if finished:
            last = finished[-1]
            try:
                self._take_over(finished, Schema.from_json(schemas[-1]))
            except Malformed as error:
                raise corrupt(self.storage.describe(last.name), last.index_offset, error) from None
        self.first_file = len(finished)
        # From the back, so that a crash here leaves no later shard to be taken for the next one.
        for number, name in reversed(listing.folders.get(0, {}).items()):
            if number >= self.first_file:
                self.storage.remove(name)

    def commit(self, new_shards: Sequence[Shard], schema: Schema | None) -> Snapshot:
        """Publish the shards taken over and `new_shards`, all of which are durable, and clear up."""
        shards = [*self.shards, *new_shards]
        metadata = self._describe(shards, schema or Schema(None))
        self._commit.publish(metadata, shards, self._previous_files())
        # It is opened first, since a cache may evict it as soon as the lock is released.
        source = source_from(self.storage, metadata)
        self._commit.release()
        return snapshot_of(source, self.options.threads)

    def _describe(self, shards: list[Shard], schema: Schema) -> bytes:
        sink = self.options.sink
        manifest = Manifest(
            schema=schema.to_json(), metadata=sink.metadata_json, compression=sink.compression, shards=shards
        )
        manifest.resumable = self.options.mode == "resume"
        if self.build_started is not None:
            manifest.build_seconds = time.monotonic() - self.build_started
        record = SnapshotMetadataRecord(
            graph_hash=self.graph_hash,
            # TensorFlow refuses a version by name only if this folder holds a shard.
            run_id=shards[-1].name.partition("/")[0] if shards else self.id,
            creation_timestamp=time.time_ns() // 1000,
            version=COLUMNAR_VERSION,
            dtype=[dtypes.code_of(column.dtype) for column in schema.columns],
            num_elements=elements_in(shards),
            finalized=True,
            manifest=manifest,
        )
        if self.options.format == "tensorflow":
            from snapshot_io._formats.tensorflow.indexed_source import describe_to_tensorflow

            record.version = TENSORFLOW_VERSION
            describe_to_tensorflow(record, schema)
        return encode_metadata(record)

    def _previous_files(self) -> list[str]:
        try:
            return [] if self._previous is None else source_from(self.storage, self._previous).files()
        except SnapshotError:
            return []

    def abandon(self) -> None:
        """Publish nothing more, and remove the run unless a resume or the committed snapshot needs it."""
        self._commit.abandon(self._is_worth_resuming)

    def _is_worth_resuming(self) -> bool:
        return self.resumable and bool(self.first_file or RunListing(self.storage, self.id).sizes)
