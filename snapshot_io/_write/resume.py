"""The starting point of an append or a resume, and the check that a resume is given the elements that are stored.

Theory of operation. A write makes a run folder with a marker, fills it with shards numbered from 0, and commits by
publishing metadata that lists them. The marker names the metadata that the write found, and says whether the write
adds to that snapshot or replaces it. A shard is finished once its index is durable, and a checkpoint finishes one.

So a path holds at most two things to start from: the committed snapshot, and an interrupted run, which is the latest
whose marker names the metadata that is there now. A marker that names other metadata has been overtaken by a commit.

    mode      committed    interrupted    starts from
    append    no           ignored        nothing
    append    yes          ignored        the snapshot
    resume    no           no             nothing
    resume    any          yes            the snapshot, if the run was adding to it, and then the run's finished shards
    resume    yes          no             the snapshot if a resume wrote it. Any other is refused

A resume writes a run of its own, whose marker names the shards that it has taken over. So it can itself be interrupted
and resumed any number of times, and it changes nothing of an attempt that is still alive. The parts of a transaction
have no order before their commit, so a resume leaves them alone. Those of a `map` or an import have receipts, which
give their order. They come after the finished shards, and `parts` finds them in the runs of all the attempts.

The elements of an append start after those of the snapshot, and so do those of its resume. The marker says where, and
once the resume is finished the manifest does.
"""

import bisect
import dataclasses
from collections.abc import Callable, Generator, Sequence
from functools import partial
from itertools import count, takewhile

import numpy as np

from snapshot_io._base.errors import Problem, SnapshotExistsError, SpecError, TypeMismatch, UnsupportedOptionError
from snapshot_io._catalog.metadata import check_changeable, elements_of, length_of, record_in
from snapshot_io._catalog.runs import RunListing, RunMarker, our_runs, read_run_marker
from snapshot_io._columns import nests
from snapshot_io._columns.columns import Chunk, Column, as_varlen, densified, take_column
from snapshot_io._formats.format import GrowingFormat, Layout
from snapshot_io._formats.listed_table import ListedTable
from snapshot_io._formats.registry import format_of, table_from
from snapshot_io._proto.snapshot_pb2 import Shard, SnapshotMetadataRecord
from snapshot_io._schema.field_type import FieldType
from snapshot_io._schema.kinds import JsonType
from snapshot_io._schema.schema import Schema
from snapshot_io._schema.selection import changed_at
from snapshot_io._schema.statistics import NeedsValueScan
from snapshot_io._schema.widening import convert, join
from snapshot_io._storage.base import Storage
from snapshot_io._views.snapshot import Snapshot, view_of
from snapshot_io._views.value_scan import ValueScanner
from snapshot_io._views.view import View
from snapshot_io._write.options import Options

_IN_PYTHON, _IN_COMMAND = ('mode="overwrite"', 'mode="append"'), ("--overwrite", "--append")


@dataclasses.dataclass
class StartingPoint:
    """The stored elements that a write begins with, and its options, which have inherited what the user left out."""

    options: Options
    schema: Schema | None = None  # Of the stored elements.
    appended_to: Schema | None = None  # Of those among them that are committed.
    shards: list[Shard] = dataclasses.field(default_factory=list)
    record: SnapshotMetadataRecord = dataclasses.field(default_factory=SnapshotMetadataRecord)  # What is added to.
    table: ListedTable | None = None  # That record's.
    appends: bool = False
    # Where among the stored elements the write's own may start, the likeliest first. A comparison tells which.
    firsts: list[int] = dataclasses.field(default_factory=lambda: [0])
    resumed: RunMarker | None = None  # The interrupted run's marker.
    attempts: list[tuple[str, int]] = dataclasses.field(default_factory=list)  # As in a marker's `resumes`.
    runs_with_parts: list[RunListing] = dataclasses.field(default_factory=list)  # All the attempts', or none.


def find_start(storage: Storage, options: Options, metadata: bytes | None) -> StartingPoint:
    """`metadata` is that of the committed snapshot. This only reads."""
    start = StartingPoint(options)
    if options.mode not in ("append", "resume"):
        return start
    format = options.format.growing(options.mode)
    run_id, marker = interrupted_run(storage, metadata) if options.mode == "resume" else ("", None)
    if marker is not None:
        start.options = options.inheriting(Layout(marker.compression, *marker.layout))
    if metadata is not None and (marker is None or marker.appends):
        table = _committed_table(storage, metadata, options.mode)
        if options.mode == "resume" and marker is None and not table.record.manifest.resumable:
            what = f"{storage.root} holds a finished snapshot, and no interrupted write to resume."
            advice = "Pass {1} to add to it, or {0} to replace it."
            raise SnapshotExistsError(Problem(what, advice.format(*_IN_PYTHON), advice.format(*_IN_COMMAND)))
        start.appends, start.record = True, table.record
        start.table = table
        start.options = start.options.inheriting(Layout.stored_in(table.record.manifest))
        _take_over(start, table.shards, table.outline)
        start.appended_to = start.schema
        start.firsts = [table.length()] if options.mode == "append" else _firsts(table.record, marker)
    if marker is not None:
        found = marker.taken_over(storage) | RunListing(storage, run_id).sequence
        names = [found[number] for number in takewhile(found.__contains__, count())]
        shards, schema = format.finished_shards(storage, names)
        start.resumed = marker
        start.attempts = [(earlier, min(stop, len(shards))) for earlier, stop in marker.resumes]
        start.attempts.append((run_id, len(shards)))
        if schema is not None:
            _take_over(start, shards, schema)
        listings = [RunListing(storage, earlier) for earlier, _ in start.attempts]
        start.runs_with_parts = listings if any(listing.receipts for listing in listings) else []
    return start


def _firsts(committed: SnapshotMetadataRecord, marker: RunMarker | None) -> list[int]:
    """For a resume that adds to a snapshot. It may always be given the whole snapshot's elements, too."""
    manifest, length = committed.manifest, length_of(committed)
    if marker is None:
        firsts = [manifest.resumes_from, 0]
    elif (marked := marker.source.partition(" ")[0]).isdecimal():
        firsts = [int(marked), 0]
    else:
        # The markers of earlier releases don't tell an append from the resume of a finished write.
        firsts = [0, length] if manifest.resumable else [length, 0]
    return list(dict.fromkeys(min(first, length) for first in firsts))


def remove_unfinished_shards(storage: Storage, run_id: str, first_file: int) -> None:
    # From the back, so that a crash here leaves no later shard to be taken for the next one.
    for number, name in reversed(RunListing(storage, run_id).sequence.items()):
        if number >= first_file:
            storage.remove(name)


def interrupted_run(storage: Storage, metadata: bytes | None) -> tuple[str, RunMarker | None]:
    for run_id in reversed(our_runs(storage)):
        marker = read_run_marker(storage, run_id)
        if marker is not None and marker.can_resume(metadata) and marker.has_order(RunListing(storage, run_id)):
            return run_id, marker
    return "", None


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


def _take_over(start: StartingPoint, shards: Sequence[Shard], schema: Schema) -> None:
    start.shards += shards
    # An empty snapshot's inferred spec says nothing about the elements to come.
    if schema.declared or any(map(elements_of, shards)):
        start.schema = schema


def bound_schema(
    stored: Schema | None, options: Options, scanner: Callable[[], ValueScanner], storage: Storage
) -> Schema | None:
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
            except NeedsValueScan as need:
                need.path = (*path, *need.path)
                raise
            except TypeMismatch:
                what = f"The hint {field.spec} for {nests.field_name(path)}" if path else f"The spec {field.spec}"
                raise SpecError(f"{what} doesn't fit {storage.root}, which has {stored.spec}.") from None
        return schema.with_root(root)

    return scanner().joining(bind, stored) if given else stored


def _bound_field(given: FieldType, stored: FieldType) -> FieldType:
    # A JsonSpec that was hinted lets its key be absent, so the stored type may have wrapped it.
    if isinstance(given, JsonType) and isinstance(stored.without_gaps(), JsonType):
        return stored
    return join(stored.declared(False), given)


class Comparison:
    """The comparison of a resumed write's elements with the stored ones.

    It is given the write's elements from the first, and narrows `start.firsts` down to the one that they start at.
    Both are compared as columns in one schema, so it makes no difference whether they come as elements or batches.
    """

    def __init__(self, start: StartingPoint, stored: View, root: str) -> None:
        self._start = start
        self._root = root
        self.first = start.firsts[0]
        self._passed = 0
        self._all = self._readers = [_StoredElements(stored, first) for first in start.firsts]

    @property
    def is_done(self) -> bool:
        return not self._readers or not self._readers[0].left

    def unstored(self, chunk: Chunk, schema: Schema) -> Chunk:
        """Those of the next elements that are not stored. Raises SnapshotExistsError if the others differ."""
        if not self._readers:
            return chunk
        wanted = {reader: min(reader.left, chunk.size) for reader in self._readers}
        equal = {reader: reader.count_equal(chunk, schema) for reader in self._readers}
        readers = [reader for reader in self._readers if equal[reader] == wanted[reader]]
        if not readers:
            raise self.refusal(f"Element {self._passed + max(equal.values())} is the first that differs.")
        best = readers[0]
        if not wanted[best] and len(readers) > 1:
            raise self._ambiguity()
        self._passed += chunk.size
        self._readers = [reader for reader in readers if reader.left] if best.left else []
        if not best.left:
            self._start.firsts = [best.first]
            self.close()
        return chunk.cut(wanted[best], chunk.size)

    def refuse_too_few(self) -> None:
        """For when all the elements have been given."""
        if not self.is_done:
            what = (
                f"{self._root} already holds {self._passed + self._readers[0].left} elements of this "
                f"write, but only {self._passed} were passed."
            )
            advice = "To resume with write(), pass them all again; to pass only the rest, use a Writer."
            raise ValueError(Problem(what, advice))

    def refusal(self, detail: str = "") -> SnapshotExistsError:
        what = f"{self._root} can't be resumed from this source, which doesn't start with the elements stored there."
        advice = "Pass the source that the write began with, or start again with {}."
        if self._start.appends:
            advice = "Pass the source that the write began with. Or add this one with {1}, or replace all with {0}."
        in_python = f"{advice.format(*_IN_PYTHON)} To go on with other elements, use a Writer."
        return SnapshotExistsError(Problem(f"{what} {detail}".rstrip(), in_python, advice.format(*_IN_COMMAND)))

    def _ambiguity(self) -> SnapshotExistsError:
        what = (
            f"The last write to {self._root} was an append that stored nothing, and this source starts "
            "with the elements of the snapshot itself, so it isn't clear whether they are to be there twice."
        )
        advice = "Pass {1} to add all of the source, or {0} to keep nothing else."
        return SnapshotExistsError(Problem(what, advice.format(*_IN_PYTHON), advice.format(*_IN_COMMAND)))

    def close(self) -> None:
        for reader in self._all:
            reader.close()


class _StoredElements:
    """The stored elements from `first` on, of which `left` have yet to be compared."""

    def __init__(self, stored: View, first: int) -> None:
        self.first, self.left = first, stored.length() - first
        self._root = stored.projection.schema.root
        self._chunks: Generator[Chunk, None, None] = view_of(Snapshot(stored)[first:]).chunks()
        self._held = Chunk(0, [])

    def count_equal(self, chunk: Chunk, schema: Schema) -> int:
        """Pass as many elements as are equal to the chunk's, whose schema holds the stored ones too."""
        done = 0
        while self.left and done < chunk.size:
            held = self._held if self._held.size else next(self._chunks)
            count = min(held.size, chunk.size - done)
            old = Chunk(count, convert(self._root, held.cut(0, count).columns, count, schema.root))
            if (equal := _equal_start(old, chunk.cut(done, done + count))) < count:
                return done + equal
            self._held = held.cut(count, held.size)
            self.left -= count
            done += count
        return done

    def close(self) -> None:
        self._chunks.close()


def _equal_start(old: Chunk, new: Chunk) -> int:
    """How many elements come before the first that differs."""

    def differ_within(count: int) -> bool:
        return not all(map(_are_equal, old.cut(0, count).columns, new.cut(0, count).columns))

    return bisect.bisect(range(1, old.size), False, key=differ_within) if differ_within(old.size) else old.size


def _are_equal(first: Column, second: Column) -> bool:
    a, b = as_varlen(first), as_varlen(second)
    sizes = np.diff(a.offsets)
    if not np.array_equal(sizes, np.diff(b.offsets)):
        return False
    # What has no items may have been given any shape.
    filled = np.flatnonzero(sizes)
    a, b = (as_varlen(densified(take_column(column, filled))) for column in (a, b))
    rank = min(a.shapes.shape[1], b.shapes.shape[1])
    if not np.array_equal(a.shapes[:, :rank], b.shapes[:, :rank]):
        return False
    if a.values.dtype == object:
        return bool(a.values.tolist() == b.values.tolist())
    return a.values.tobytes() == b.values.tobytes()
