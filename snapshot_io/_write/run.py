"""Run: one write's folder of shards, with its target, what it starts from, and the metadata that commits it."""

import dataclasses
import json
import math
import os
import re
import time
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from snapshot_io._arrow.origins import OriginTracker, origins_for, origins_from_json
from snapshot_io._base.errors import Problem, SnapshotError, SnapshotExistsError, SpecError
from snapshot_io._catalog.commit import Commit
from snapshot_io._catalog.discovery import ending_of, kind_by_name, pipeline_folders, runs_with_shards
from snapshot_io._catalog.history import History, backups_in
from snapshot_io._catalog.metadata import (
    drop_block_counts,
    elements_in,
    encode_metadata,
    length_of,
    order_bytes_of,
    raw_bytes_of,
    read_metadata,
    revision_id,
)
from snapshot_io._catalog.runs import RunMarker, discard_run
from snapshot_io._columns.nests import Path
from snapshot_io._formats.format import Format, GrowingFormat
from snapshot_io._formats.registry import side_files_of, table_from
from snapshot_io._formats.table import Salvageable, Table
from snapshot_io._proto.snapshot_pb2 import Shard, SnapshotMetadataRecord
from snapshot_io._schema.field_type import FieldType
from snapshot_io._schema.schema import Schema, warn_of_unused_hints
from snapshot_io._storage.base import Storage
from snapshot_io._storage.locate import PathLike, storage_at
from snapshot_io._storage.locks import all_writers_lock
from snapshot_io._views.snapshot import Snapshot
from snapshot_io._views.value_scan import ValueScanner
from snapshot_io._views.view import View
from snapshot_io._write.options import MetadataSources, Options, with_layout_of
from snapshot_io._write.resume import Comparison, bound_schema, find_start, remove_unfinished_shards

# Of data files and archives, beside the endings of the formats that are imported.
_OTHER_ENDINGS = re.compile(
    r"\.(txt|text|xml|ya?ml|xlsx?|ods|npy|npz|safetensors|pt|pth|pkl|pickle|joblib|bin|mat|h5|hdf5?|nc|zarr|avro|orc"
    r"|lance|array_record|msgpack|db|sqlite3?|duckdb|zip|7z|rar|gz|bz2|xz|zst|lz4|br)$"
)


def target_at(path: PathLike, storage_options: dict[str, Any] | None) -> Storage:
    """The folder to write a snapshot to. Whoever names it like a data file expects such a file, so that is refused."""
    storage = storage_at(path, storage_options)
    name = (storage.parent() or (storage, ""))[1].lower()
    ending = f".{ending_of(name.removesuffix('.snappy'))}"
    is_named_like_a_file = kind_by_name(ending) or _OTHER_ENDINGS.search(ending) or _OTHER_ENDINGS.search(name)
    if not is_named_like_a_file or os.fsdecode(path).endswith(("/", os.sep)):
        return storage
    if read_metadata(storage) is not None or runs_with_shards(storage) or pipeline_folders(storage):
        return storage
    what = f"A snapshot is a folder, but {storage.root} is named like a file of another format."
    advice = (
        "Choose a name such as data.snap, or end this one with a slash. "
        "`{}` writes a snapshot as a Parquet, JSON Lines or TFRecord file."
    )
    raise ValueError(Problem(what, advice.format("export"), advice.format("snapshot-io export")))


def _refuse_existing(storage: Storage, mode: str, metadata: bytes | None) -> None:
    if metadata is not None:
        is_refused = mode == "create"
    elif mode != "overwrite" and backups_in(storage):
        what = f"The snapshot at {storage.root} has lost its snapshot.metadata, and this write would discard its data."
        advice = "Save it with `snapshot-io recover`, or replace it with {}."
        raise SnapshotExistsError(Problem(what, advice.format('mode="overwrite"'), advice.format("--overwrite")))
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


def finish_record(record: SnapshotMetadataRecord, format: Format, schema: Schema, run_id: str) -> None:
    """Set all that follows from a record's shards and schema, and clear what held only for the one that it copies."""
    manifest = record.manifest
    record.ClearField("crc32c")
    manifest.ClearField("history")
    manifest.ClearField("build_seconds")
    manifest.schema = schema.to_json()
    if isinstance(format, GrowingFormat):
        drop_block_counts(manifest.shards)
        named = manifest.features.to_read
        used = sorted({name for shard in manifest.shards for name in shard.features})
        named.extend([name for name in (*format.features, *used) if name not in named])
    # TensorFlow refuses a version by name only if this folder holds a shard.
    record.run_id = manifest.shards[-1].name.partition("/")[0] if manifest.shards else run_id
    record.creation_timestamp = time.time_ns() // 1000
    record.version = format.version
    record.dtype[:] = format.dtype_codes(schema)
    record.num_elements = elements_in(manifest.shards)
    record.finalized = True


def opened_result(commit: Commit, metadata: bytes, threads: int | None) -> Snapshot:
    """What a commit has published. It is held before the lock is released, after which anyone may remove it."""
    table = table_from(commit.storage, metadata)
    table.hold()
    commit.release()
    return Snapshot(View.whole(table, threads))


class Run:
    """One write's folder of shards, from its claim on the path to its commit.

    Making a Run takes the lock, finds the `start`, and writes the marker. Others then write shards into the folder, and
    call `commit` or `abandon`. `shards` are the stored ones that it starts from, and `schema` is theirs under the spec
    or hints that were given. A new snapshot gets the layout of the `sources` that it is a rewrite of, and `metadata` is
    as for `keep_metadata`. `abandoned` is for `anew`. Only a caller that `takes_parts` may resume a run that has some.
    """

    def __init__(
        self,
        storage: Storage,
        options: Options,
        sources: Iterable[Table | Salvageable] = (),
        metadata: Mapping[str, Any] | None = None,
        abandoned: "Run | None" = None,
        takes_parts: bool = False,
    ) -> None:
        if storage.is_file():
            raise SnapshotExistsError(f"{storage.root} is a file, and a snapshot is a folder. Choose another path.")
        # Asked before the lock too, so that the answer doesn't depend on write access or on another writer.
        _refuse_existing(storage, options.mode, read_metadata(storage))
        self.storage = storage
        self.resumable = options.mode == "resume"
        self.build_started: float | None = None
        self.rounds_order_bytes = False  # For elements whose size depends on where chance has cut their blocks.
        self._commit = Commit(storage, side_files_of)
        self.previous = self._commit.previous
        try:
            _refuse_existing(storage, options.mode, self.previous)
            if self.previous is not None:
                storage.check_can_swap()
                if options.mode == "overwrite":
                    History(storage, self.previous).check_replaceable_in(options.format.version)
            self.start = start = find_start(storage, options, self.previous)
            if start.runs_with_parts and not takes_parts:
                what = f"{storage.root} holds the finished parts of an interrupted `map` or import."
                advice = "Make that call again, or start anew with {}."
                raise SnapshotExistsError(
                    Problem(what, advice.format('mode="overwrite"'), advice.format("--overwrite"))
                )
            self.options, self.shards, self.appends = start.options, start.shards, start.appends
            self.graph_hash = start.record.graph_hash
            self.num_committed = length_of(start.record)
            self.first_file = start.attempts[-1][1] if start.attempts else 0
            # What the interrupted conversion was reading, and what this one is known to be. A Writer has none.
            self.found_source, self.source = "", ""
            self._marker: RunMarker | None = None
            stored_json = start.record.manifest.metadata
            if start.resumed is not None:
                self.found_source, stored_json = start.resumed.source.partition(" ")[2], start.resumed.metadata
            elif not start.appends:
                self.options = with_layout_of(sources, self.options)
            self._metadata = MetadataSources(
                json.loads(options.metadata_json), metadata or {}, json.loads(stored_json or "{}")
            )
            if abandoned is not None:
                if revision_id(self.previous) != revision_id(abandoned.previous):
                    raise self._commit.overtaken()
                self.options = dataclasses.replace(self.options, mode=abandoned.options.mode)
                self.resumable, start.firsts = abandoned.resumable, abandoned.firsts[:1]
            self.origins = OriginTracker()
            if start.schema is not None and start.record.num_elements:
                stored = origins_from_json(start.record.manifest.arrow_columns)
                self.origins.note(origins_for(start.schema.root, stored), self.num_committed)
            self.schema = start.schema  # The scanner reads it.
            self.schema = bound_schema(start.schema, options, self.scanner, storage)
            if start.attempts:
                self._commit.take_over(self._new_marker(self.found_source))
                if all_writers_lock(storage):
                    remove_unfinished_shards(storage, *start.attempts[-1])
            elif options.format.shards_hold_schema:
                self.write_marker()
        except BaseException:
            self.abandon()
            raise

    @property
    def id(self) -> str:
        return self._commit.run_id

    @property
    def num_elements(self) -> int:
        return self._length_with(self.shards)

    def _length_with(self, shards: Sequence[Shard]) -> int:
        return self.num_committed + elements_in(shards[len(self.start.record.manifest.shards) :])

    @property
    def firsts(self) -> list[int]:
        return self.start.firsts

    def stored_views(self) -> list[View]:
        """The elements that the run starts from, if some of their values have not been observed."""
        if self.schema is None or not self.shards or self.schema.root.all_observed() is self.schema.root:
            return []
        return [self._stored((), self.schema)]

    def comparison(self, later: Sequence[Shard] = (), schema: Schema | None = None) -> Comparison:
        """With the elements that the run starts from and those of some `later` shards, all of which fit `schema`."""
        return Comparison(self.start, self._stored(later, schema or self.schema), self.storage.root)

    def _stored(self, later: Sequence[Shard], schema: Schema | None) -> View:
        assert schema is not None
        metadata = encode_metadata(self._record_for([*self.shards, *later], schema))
        return View.whole(table_from(self.storage, metadata), self.options.threads)

    def bind(self, schema: Schema | None, hints: dict[Path, FieldType]) -> None:
        """Take another spec or other hints, before anything is written."""
        self.options = dataclasses.replace(self.options, schema=schema, hints=hints)
        self.schema = bound_schema(self.start.schema, self.options, self.scanner, self.storage)

    def anew(self, options: Options) -> "Run":
        """Drop this run and the earlier attempts with all their shards, and begin another with the same aim."""
        self.abandon()
        mode = "append" if self.appends else "create" if self.previous is None else "overwrite"
        run = Run(self.storage, dataclasses.replace(options, mode=mode, layout=self.options.layout), abandoned=self)
        for run_id in reversed([*self._commit.earlier_runs, self.id]):
            discard_run(self.storage, run_id)
        return run

    def scanner(self) -> ValueScanner:
        return ValueScanner(self.stored_views())

    @property
    def has_elements_to_compare(self) -> bool:
        """Whether any of the stored elements may be this write's own, and so be given to it again."""
        return self.num_elements > min(self.firsts)

    def replaces_elements(self) -> bool:
        """Whether the commit would do away with a snapshot that has elements, or may have."""
        previous = None if self.appends else self.previous
        try:
            return previous is not None and table_from(self.storage, previous).stated_length != 0
        except SnapshotError:
            return True

    def keep_metadata(self, metadata: Mapping[str, Any]) -> None:
        """Take in the metadata of the elements to come. Raises SpecError if their classes clash with the stored."""
        self._metadata = self._metadata._replace(source=metadata)
        self._metadata_json()

    def forget_marked_metadata(self) -> None:
        """For a resume that has taken over no shards, and may have another source than the interrupted run."""
        self._metadata = self._metadata._replace(stored=json.loads(self.start.record.manifest.metadata or "{}"))

    def _metadata_json(self) -> str:
        return json.dumps(self._metadata.joined(self.storage.root, self.options.mode == "append" or self.firsts[0] > 0))

    def write_marker(self, schema: Schema | None = None) -> None:
        """Bring the marker up to date."""
        if (marker := self._new_marker(self.source, schema)) != self._marker:
            self._commit.write_marker(marker)
            self._marker = marker

    def _new_marker(self, source: str, schema: Schema | None = None) -> RunMarker:
        first, layout = self.firsts[0], self.options.layout[1:]
        is_unclear = first < max(self.firsts)  # That stays so until a comparison tells.
        return RunMarker(
            format=self.options.format.name,
            compression=self.options.sink.compression,
            replaces=revision_id(self.previous),
            appends=self.appends,
            metadata=self._metadata_json(),
            schema=schema.to_json() if schema else "",
            source=f"{first} {source}" if source or (self.appends and not is_unclear) else "",
            layout=() if layout == (None, None, None) else layout,
            resumes=self.start.attempts,
        )

    def sink_options(self) -> Options:
        """The options for the shards, which repeat the metadata."""
        return dataclasses.replace(self.options, metadata_json=self._metadata_json())

    def refuse_missing(self, new_shards: Sequence[Shard]) -> None:
        self._commit.refuse_missing([*self.shards, *new_shards])

    def commit(
        self,
        new_shards: Sequence[Shard],
        schema: Schema | None,
        unmet_hints: Collection[Path] = (),
        *,
        is_checked: bool = False,
    ) -> Snapshot:
        """Publish the shards taken over and `new_shards`, all of which are durable, and clear up."""
        if not is_checked:
            self.refuse_missing(new_shards)
        shards = [*self.shards, *new_shards]
        record = self._record_for(shards, self.options.format.stored_schema(schema or Schema(None)))
        snapshot = opened_result(
            self._commit, self._commit.publish(record, self._previous_files()), self.options.threads
        )
        if self.options.hints and schema is not None and shards:
            warn_of_unused_hints(self.options.hints, schema, unmet_hints)
        return snapshot

    def _record_for(self, shards: list[Shard], schema: Schema) -> SnapshotMetadataRecord:
        # Starting from the metadata that is appended to keeps the fields that only a later release knows.
        record = SnapshotMetadataRecord()
        record.CopyFrom(self.start.record)
        manifest = record.manifest
        if not schema.root.is_dict and any(
            own.num_elements and own.fields not in ("", "[]") for own in manifest.fragments
        ):
            what = (
                f"The fields of {self.storage.root} were revised, so all its elements have to be dicts, and none None."
            )
            raise SpecError(Problem(what, "Leave the others out, or `convert` the snapshot first."))
        manifest.metadata = self._metadata_json()
        manifest.arrow_columns = self.origins.to_json(self._length_with(shards))
        self.options.layout._replace(compression=self.options.sink.compression).store_in(manifest)
        manifest.resumable = self.options.mode == "resume"
        manifest.resumes_from = self.firsts[0] if manifest.resumable else 0
        manifest.shards.extend(shards[len(manifest.shards) :])
        finish_record(record, self.options.format, schema, self.id)
        if self.build_started is not None:
            manifest.build_seconds = time.monotonic() - self.build_started
        record.graph_hash = self.graph_hash
        if (committed := self.start.table) is not None:
            manifest.revision.action = "append"
            manifest.revision.base.CopyFrom(committed.base)
            manifest.revision.ClearField("raw_bytes")
            if length_of(record) == self.num_committed:
                manifest.revision.raw_bytes = order_bytes_of(committed.record)
        if self.rounds_order_bytes and length_of(record) > self.num_committed and (size := raw_bytes_of(record)):
            # Shuffles go by this size, and a job that is run again should give the same ones.
            manifest.revision.raw_bytes = round(2 ** (round(2 * math.log2(size)) / 2))
        if self.options.message or self.appends:
            manifest.revision.message = self.options.message
        return record

    def _previous_files(self) -> list[str]:
        """Those of a snapshot that has no history to tell which are still needed."""
        previous = None if self.appends or History(self.storage, self.previous).number else self.previous
        try:
            return [] if previous is None else table_from(self.storage, previous).files()
        except SnapshotError:
            return []

    def abandon(self) -> None:
        """Publish nothing more, and remove the run unless a resume or the committed snapshot needs it."""
        self._commit.abandon(for_resuming=self.resumable)
