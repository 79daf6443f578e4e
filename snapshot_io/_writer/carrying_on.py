"""Where an append or a resume starts from.

Theory of operation. A write makes a run folder with a marker, fills it with shards numbered from 0, and commits by
publishing metadata that lists them. The marker names the metadata that the write found, and says whether the write
adds to that snapshot or replaces it. A shard is finished once its index is durable, and a checkpoint finishes one.

So a path holds at most two things to carry on from: the committed snapshot, and an interrupted run, which is the latest
whose marker names the metadata that is there now. A marker that names other metadata has been overtaken by a commit.

    mode      committed    interrupted    starts from
    append    no           ignored        nothing
    append    yes          ignored        the snapshot
    resume    no           no             nothing
    resume    any          yes            the snapshot, if the run was adding to it, and then the run's finished shards
    resume    yes          no             the snapshot if a resume wrote it. Any other is refused

A resume goes on in the interrupted run's own folder, so it can itself be interrupted and resumed any number of times.
"""

import dataclasses
from collections.abc import Callable, Sequence
from functools import partial
from itertools import count, takewhile

from snapshot_io._errors import Misfit, SnapshotExistsError, SpecError, UnsupportedOptionError
from snapshot_io._formats.format import GrowingFormat
from snapshot_io._formats.listed_table import ListedTable
from snapshot_io._formats.registry import format_of, table_from
from snapshot_io._proto.snapshot_pb2 import Shard, SnapshotMetadataRecord
from snapshot_io._storage.base import Storage
from snapshot_io._store.features import check_changeable
from snapshot_io._store.metadata import elements_of, record_in
from snapshot_io._store.pending import Pending, our_runs, read_pending
from snapshot_io._store.runs import RunListing, shard_name
from snapshot_io._types import nests
from snapshot_io._types.field_type import FieldType
from snapshot_io._types.kinds.json import JsonType
from snapshot_io._types.schema import Schema
from snapshot_io._types.seen_values import NeedsExamining
from snapshot_io._types.selecting import changed_at
from snapshot_io._types.widening import join, without_gaps
from snapshot_io._views.examining import Examiner
from snapshot_io._writer.options import Options


@dataclasses.dataclass
class Start:
    """What a write begins with. The options have inherited what the user left out."""

    options: Options
    schema: Schema | None = None  # Of the stored elements.
    appended_to: Schema | None = None  # Of those among them that are committed.
    shards: list[Shard] = dataclasses.field(default_factory=list)
    record: SnapshotMetadataRecord = dataclasses.field(default_factory=SnapshotMetadataRecord)  # What is added to.
    graph_hash: str = ""
    appends: bool = False
    resumed_run: str | None = None
    first_file: int = 0  # The number of finished shards in that run.
    source: str = ""  # As that run's marker has it.


def find_start(storage: Storage, options: Options, metadata: bytes | None) -> Start:
    """`metadata` is that of the committed snapshot. This only reads."""
    start = Start(options)
    if options.mode not in ("append", "resume"):
        return start
    format = options.format.growing(options.mode)
    interrupted = _interrupted_run(storage, metadata) if options.mode == "resume" else None
    if metadata is not None and (interrupted is None or interrupted[1].appends):
        table = _committed_table(storage, metadata, options.mode)
        # Its elements may have nothing to do with the producer's, whose first ones would then be skipped.
        if options.mode == "resume" and interrupted is None and not table.record.manifest.resumable:
            raise SnapshotExistsError(
                f"{storage.root} holds a finished snapshot, and no interrupted write to resume. "
                'Pass mode="append" to add to it, or mode="overwrite" to replace it.'
            )
        start.appends, start.record, start.graph_hash = True, table.record, table.record.graph_hash
        _inherit(start, table.record.manifest.compression, table.metadata_json)
        _take_over(start, table.shards, table.outline)
        start.appended_to = start.schema
    if interrupted is not None:
        start.resumed_run, pending = interrupted
        start.source = pending.source
        _inherit(start, pending.compression, pending.metadata)
        shards, schema = _finished_shards(storage, format, start.resumed_run)
        start.first_file = len(shards)
        if schema is not None:
            _take_over(start, shards, schema)
    return start


def remove_unfinished_shards(storage: Storage, run_id: str, first_file: int) -> None:
    # From the back, so that a crash here leaves no later shard to be taken for the next one.
    for number, name in reversed(RunListing(storage, run_id).folders.get(0, {}).items()):
        if number >= first_file:
            storage.remove(name)


def _interrupted_run(storage: Storage, metadata: bytes | None) -> tuple[str, Pending] | None:
    for run_id in reversed(our_runs(storage)):
        pending = read_pending(storage, run_id)
        if pending is not None and pending.can_carry_on(metadata):
            return run_id, pending
    return None


def _committed_table(storage: Storage, metadata: bytes, mode: str) -> ListedTable:
    table = table_from(storage, metadata)
    format = format_of(table.record if isinstance(table, ListedTable) else record_in(storage, metadata))
    if not isinstance(format, GrowingFormat) or not isinstance(table, ListedTable):
        raise UnsupportedOptionError(
            f"{storage.root} is in the {format.title} format, which can't {mode}. "
            "`convert` it to the columnar format first."
        )
    check_changeable(table.record.manifest.features, storage.root)
    return table


def _finished_shards(storage: Storage, format: GrowingFormat, run_id: str) -> tuple[list[Shard], Schema | None]:
    present = RunListing(storage, run_id).sizes
    names_in_order = (shard_name(run_id, 0, number) for number in count())
    return format.finished_shards(storage, list(takewhile(lambda name: name in present, names_in_order)))


def _inherit(start: Start, compression: str, metadata_json: str) -> None:
    options, sink = start.options, start.options.sink
    if not options.compression_given and compression == "none":
        sink = sink._replace(compression=compression)
    if not options.metadata_given:
        sink = sink._replace(metadata_json=metadata_json)
    start.options = dataclasses.replace(options, sink=sink)


def _take_over(start: Start, shards: Sequence[Shard], schema: Schema) -> None:
    start.shards += shards
    # An empty snapshot's inferred spec says nothing about the elements to come.
    if schema.declared or any(map(elements_of, shards)):
        start.schema = schema


def bound(stored: Schema | None, options: Options, examiner: Callable[[], Examiner], storage: Storage) -> Schema | None:
    """The schema of the stored elements, under the spec or the hints that this write was given."""
    if stored is None:
        return options.schema
    given = options.hints if options.schema is None else {(): options.schema.root}
    if options.schema is None and stored.declared:
        return stored

    def bind(schema: Schema) -> Schema:
        root = schema.root
        for path, field in given.items():
            try:
                root = changed_at(root, path, partial(_bound_field, field))
            except NeedsExamining as need:
                need.path = (*path, *need.path)
                raise
            except Misfit:
                what = f"The hint {field.spec} for {nests.field_name(path)}" if path else f"The spec {field.spec}"
                raise SpecError(f"{what} doesn't fit {storage.root}, which has {stored.spec}.") from None
        return schema.with_root(root)

    return examiner().joining(bind, stored) if given else stored


def _bound_field(given: FieldType, stored: FieldType) -> FieldType:
    # A JsonSpec that was hinted lets its key be absent, so the stored type may have wrapped it.
    if isinstance(given, JsonType) and isinstance(without_gaps(stored), JsonType):
        return stored
    return join(stored.declared(False), given)
