"""A run: one writer's claim on a path, from taking the lock to the commit or to giving up."""

import contextlib
import dataclasses
import os
import time
import weakref
from collections.abc import Callable, Sequence

from snapshot_io._errors import Malformed, SnapshotError, SnapshotExistsError, SpecError, corrupt
from snapshot_io._formats.columnar.salvage import checked_bytes, describe_finished
from snapshot_io._formats.columnar.source import ColumnarSource
from snapshot_io._formats.discovery import pipeline_folders, source_from
from snapshot_io._formats.metadata import (
    COLUMNAR_VERSION,
    METADATA_NAME,
    TENSORFLOW_VERSION,
    elements_in,
    encode_metadata,
    fingerprint_of,
    read_metadata,
)
from snapshot_io._formats.pending import Pending, our_runs, read_pending
from snapshot_io._formats.runs import PENDING_NAME, RunListing, new_run_id, remove_files, remove_run, shard_name
from snapshot_io._proto.snapshot_pb2 import Manifest, Shard, ShardSummary, SnapshotMetadataRecord
from snapshot_io._reader.snapshot import Snapshot, snapshot_of
from snapshot_io._storage.base import Storage
from snapshot_io._values import dtypes
from snapshot_io._values.schema import Schema
from snapshot_io._writer.options import Options, UnsupportedOptionError


def _release_in(process: int, release: Callable[[], None]) -> None:
    if process == os.getpid():
        release()


class Run:
    """`shards` and `schema` start as those of the elements that the run carries on from, if there are any."""

    def __init__(self, storage: Storage, options: Options) -> None:
        self.storage = storage
        self.options = options
        self.id = new_run_id()
        self.shards: list[Shard] = []
        self.schema = options.schema
        self.first_file = 0
        self.resumable = options.mode == "resume"
        self.graph_hash = ""
        self.build_started: float | None = None
        self._appends = False
        self._published: bytes | None = None
        self._process = os.getpid()
        if storage.is_file():
            raise SnapshotExistsError(f"{storage.root} is a file, and a snapshot is a folder. Choose another path.")
        self._refuse_existing(read_metadata(storage))
        self._release = weakref.finalize(self, _release_in, self._process, storage.lock())
        try:
            self._previous = read_metadata(storage)
            self._refuse_existing(self._previous)
            if options.mode in ("append", "resume") and self._carry_on():
                return
            if options.format == "columnar":
                self.mark_pending()
        except BaseException:
            self.abandon()
            raise

    @property
    def num_elements(self) -> int:
        return elements_in(self.shards)

    def mark_pending(self, schema: Schema | None = None) -> None:
        format, sink, replaces = self.options.format, self.options.sink, fingerprint_of(self._previous)
        described = schema.to_json() if schema else ""
        Pending(format, sink.compression, replaces, self._appends, sink.metadata_json, described).write(
            self.storage, self.id
        )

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
            self.id, pending = interrupted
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
        finished: list[tuple[Shard, ShardSummary]] = []
        while (name := shard_name(self.id, 0, len(finished))) in listing.sizes:
            if (described := describe_finished(self.storage, name)) is None:
                break
            finished.append(described)
        if finished and name not in listing.sizes:
            # No later file was begun, so a power cut may have come before all of this one was on the disk.
            try:
                for _ in checked_bytes(self.storage, finished[-1][0]):
                    pass
            except SnapshotError:
                finished.pop()
        if finished:
            last, summary = finished[-1]
            try:
                self._take_over([shard for shard, _ in finished], Schema.from_json(summary.schema))
            except Malformed as error:
                raise corrupt(self.storage.describe(last.name), last.index_offset, error) from None
        self.first_file = len(finished)
        # From the back, so that a crash here leaves no later shard to be taken for the next one.
        for name in reversed([name for name in listing.sizes if name not in {shard.name for shard in self.shards}]):
            self.storage.remove(name)

    def commit(self, new_shards: Sequence[Shard], schema: Schema | None) -> Snapshot:
        """Publish the shards taken over and `new_shards`, all of which are durable, and clear up."""
        storage, shards = self.storage, [*self.shards, *new_shards]
        files = self._describe(shards, schema or Schema(None))
        if read_metadata(storage) != self._previous:
            raise SnapshotExistsError(f"Another writer has changed {storage.root} during this write. Write again.")
        kept = {shard.name for shard in shards} | set(files)
        replaced = [name for name in self._previous_files() if name not in kept]
        self._published = files[METADATA_NAME]
        if self._previous is not None:
            # The old snapshot may need its side files until it is replaced, and the new one doesn't need its own.
            files = dict(reversed(files.items()))
        storage.publish(files, exclusive=self._previous is None)
        source = source_from(storage, self._published)
        # What can't be removed now does no harm, and prune finds it.
        with contextlib.suppress(OSError):
            storage.remove(f"{self.id}/{PENDING_NAME}")
            remove_run(storage, self.id, keep=kept)
            remove_files(storage, replaced)
        self._release()
        return snapshot_of(source, self.options.threads)

    def _describe(self, shards: list[Shard], schema: Schema) -> dict[str, bytes]:
        """The files that commit the snapshot, the metadata last."""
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
        files = {}
        if self.options.format == "tensorflow":
            from snapshot_io._formats.tensorflow.indexed_source import describe_to_tensorflow

            record.version = TENSORFLOW_VERSION
            files = describe_to_tensorflow(record, schema)
        return files | {METADATA_NAME: encode_metadata(record)}

    def _previous_files(self) -> list[str]:
        try:
            return [] if self._previous is None else source_from(self.storage, self._previous).files()
        except SnapshotError:
            return []

    def abandon(self) -> None:
        """Publish nothing more, and remove the run unless a resume or the committed snapshot needs it."""
        if self._process != os.getpid() or not self._release.alive:
            return
        try:
            with contextlib.suppress(OSError):
                # A commit can fail after its metadata has arrived.
                committed = self._published is not None and read_metadata(self.storage) == self._published
                worth_keeping = self.resumable and (self.first_file or RunListing(self.storage, self.id).sizes)
                if not committed and not worth_keeping:
                    remove_run(self.storage, self.id)
        finally:
            self._release()
