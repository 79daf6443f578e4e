"""The table under a concat or a mix: the storage of its sources end to end, and the interleaving of their elements."""

import bisect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from snapshot_io._base.allocator import keep_freed_buffers
from snapshot_io._base.caches import Cache, cached_property
from snapshot_io._base.limits import KIB, MIB
from snapshot_io._base.threads import run_ahead
from snapshot_io._columns.columns import Chunk, fixed_bytes
from snapshot_io._columns.containers import offsets_of
from snapshot_io._columns.dtypes import INT64, Array
from snapshot_io._formats.table import Blocks, Holder, Placement, Table, interleave
from snapshot_io._order.base import Order, OrderExtent, SourceOrder, chained, group_by_piece
from snapshot_io._order.mix import Mixture
from snapshot_io._order.permutation import scramble
from snapshot_io._read.fetching import MOST_STREAMS, ChunkCursor, threads_for_each
from snapshot_io._read.planning import ReadPlanner
from snapshot_io._schema.schema import Conversion, Schema
from snapshot_io._views.composed import (
    Chunks,
    ComposedTable,
    chunk_length,
    chunks_of,
    is_cheap_in_pieces,
    part_of,
    read_in_order,
)
from snapshot_io._views.view import View

# Each chunk makes a read of every source, so it is larger where there are many.
_CHUNK_BYTES = 3 * MIB
_BYTES_FOR_A_SOURCE = 128 * KIB
_MAX_CHUNK_BYTES = 8 * MIB
_SAMPLES_IN_A_CHUNK = 64
_CHUNKS_SAMPLED_AT_ONCE = 32
_BytesAt = Callable[[Array], Array]  # The sizes of the elements at some positions in storage.


class _SourceReads(NamedTuple):
    """The two ways to read a range of one source's elements."""

    stream: Callable[[int, int, int], Chunks]  # On some number of threads.
    read: Callable[[int, int], Chunk] | None  # Only where that is as cheap in small pieces.


@dataclass(frozen=True)
class _MixTask:
    """A task that makes the chunk [start, stop) of a mixture. `taken` has what the streamed sources gave for it."""

    table: ComposedTable
    mixture: Mixture
    reads: Mapping[int, _SourceReads]
    start: int
    stop: int
    size: float
    taken: Mapping[int, list[Chunk]]

    def __call__(self) -> Chunk:
        dealt = list(self.mixture.deal_range(self.start, self.stop))
        reads = {
            number: partial(read, first, first + len(own))
            for number, first, own in dealt
            if (read := self.reads[number].read)
        }
        pieces = dict(zip(reads, self.table.side_by_side(list(reads.values())), strict=True))
        chunks, places = [], []
        for number, _, own in dealt:
            done = 0
            for chunk in [pieces[number]] if number in pieces else self.taken[number]:
                chunks.append(chunk)
                places.append(own[done : done + chunk.size])
                done += chunk.size
        return interleave(chunks, places)


def _mixed_chunks(
    table: ComposedTable,
    extent: OrderExtent,
    reads: Mapping[int, _SourceReads],
    bytes_at: _BytesAt | None,
    threads: int,
    batch_size: int,
) -> Chunks:
    """The chunks of an extent of a mixture. `bytes_at` is None if all elements have about the order's size."""
    mixture = extent.order
    assert isinstance(mixture, Mixture)
    ranges = mixture.ranges(extent.start, extent.stop)
    used = [number for number, (first, last) in enumerate(ranges) if first < last]
    streamed = [number for number in used if reads[number].read is None]
    own_threads = threads_for_each(threads, len(streamed))
    cursors = {number: ChunkCursor(reads[number].stream(*ranges[number], own_threads)) for number in streamed}
    chunk_bytes = min(max(_CHUNK_BYTES, len(used) * _BYTES_FOR_A_SOURCE), _MAX_CHUNK_BYTES)
    step = chunk_length(chunk_bytes / max(8, mixture.element_bytes), batch_size)
    keep_freed_buffers(2 * _MAX_CHUNK_BYTES)

    def tasks() -> Iterator[_MixTask]:
        for start, stop, size in _chunk_ranges(extent, step, bytes_at):
            own = mixture.ranges(start, stop) if cursors else []
            taken = {number: cursor.take(own[number][1] - own[number][0]) for number, cursor in cursors.items()}
            yield _MixTask(table, mixture, reads, start, stop, size, taken)

    try:
        with closing(run_ahead(tasks(), threads if len(cursors) < len(used) else 1, lambda task: task.size)) as chunks:
            yield from chunks
    finally:
        for cursor in cursors.values():
            cursor.close()


def _chunk_ranges(extent: OrderExtent, step: int, bytes_at: _BytesAt | None) -> Iterator[tuple[int, int, float]]:
    """Ranges of `step` elements, or of fewer where those are far larger than the average, with their sizes."""
    for first in range(extent.start, extent.stop, step * _CHUNKS_SAMPLED_AT_ONCE):
        starts = np.arange(first, min(first + step * _CHUNKS_SAMPLED_AT_ONCE, extent.stop), step)
        stops = np.minimum(starts + step, extent.stop)
        sizes = np.full(len(starts), extent.order.element_bytes)
        if bytes_at is not None:
            # At random, since evenly spaced samples could all come from one source.
            draws = (scramble(np.arange(_SAMPLES_IN_A_CHUNK), 0) >> np.uint64(1)).astype(INT64)
            samples = starts[:, None] + draws % (stops - starts)[:, None]
            sizes = bytes_at(extent.order.locate(samples.reshape(-1))).reshape(samples.shape).max(axis=1)
        for start, stop, size in zip(starts.tolist(), stops.tolist(), sizes.tolist(), strict=True):
            length = step if size <= 4 * extent.order.element_bytes else max(1, int(_MAX_CHUNK_BYTES / size))
            for own in range(start, stop, length):
                yield own, min(own + length, stop), min(length, stop - own) * size


class _SourceReader:
    """A reader of some of the joint columns from one source."""

    def __init__(self, source: View, joint: Schema, columns: Sequence[int]) -> None:
        self.table: Table = source.table
        self.conversion = Conversion(source.projection.schema, joint, columns)
        self.columns = source.table_columns(self.conversion.source_columns)
        self.converted = self.conversion.apply

    def stream(self, order: Order, start: int, stop: int, threads: int, batch_size: int = 1) -> Chunks:
        with closing(chunks_of(self.table, part_of(order, start, stop), self.columns, threads, batch_size)) as chunks:
            yield from map(self.converted, chunks)

    def read(self, starts: Array, stops: Array, in_a_pass: bool) -> Chunk:
        return self.converted(self.table.read(starts, stops, self.columns, in_a_pass))

    def read_range(self, order: Order, start: int, stop: int) -> Chunk:
        return self.converted(read_in_order(self.table, order, np.array([start]), np.array([stop]), self.columns, True))

    def read_one(self, position: int) -> list[Any]:
        if self.conversion.changes_nothing:
            return self.table.read_one(position, self.columns)
        return [column[0] for column in self.read(np.array([position]), np.array([position + 1]), False).columns]


class ConcatTable(ComposedTable):
    """The tables of several views, end to end.

    Its positions cover all of each source's table. `order` leads to just the elements that the sources show.
    """

    def __init__(self, kind: str, sources: Sequence[View], joint: Schema) -> None:
        super().__init__(kind, sources)
        self.outline = joint
        self.cuts = offsets_of([source.table.length() for source in sources])
        self._starts: list[int] = self.cuts.tolist()
        self.stated_length = self._starts[-1]
        self.order = chained([self.source_order(number, source.order) for number, source in enumerate(sources)])
        self._readers: Cache[_SourceReader] = Cache()

    def source_order(self, number: int, order: Order) -> SourceOrder:
        """An order of one source's table, as one of this table."""
        return SourceOrder(order, number, self._starts[number])

    def _reader(self, number: int, columns: Sequence[int]) -> _SourceReader:
        key = (number, *columns)
        return self._readers.get(key) or self._readers.put(
            key, _SourceReader(self.sources[number], self.outline, columns)
        )

    def placement(self) -> Placement:
        return self._placement

    @cached_property
    def _placement(self) -> Placement:
        own = [source.table.placement() for source in self.sources]
        files = [placement.file_starts[:-1] + start for placement, start in zip(own, self._starts, strict=False)]
        return Placement(np.concatenate([*files, self._starts[-1:]]), sum(placement.raw_bytes for placement in own))

    @cached_property
    def _first_files(self) -> list[int]:
        return list(offsets_of([len(source.table.placement().file_starts) - 1 for source in self.sources]).tolist())

    def blocks_in(self, files: Sequence[int]) -> list[Blocks]:
        by_source = groupby(files, lambda file: bisect.bisect_right(self._first_files, file) - 1)
        reads = [
            partial(self.sources[number].table.blocks_in, [file - self._first_files[number] for file in own])
            for number, own in by_source
        ]
        return [blocks for own in self.side_by_side(reads) for blocks in own]

    def _source_at(self, position: int) -> int:
        return bisect.bisect_right(self._starts, position) - 1

    def sources_at(self, positions: Array) -> Iterator[tuple[View, Array, Array]]:
        """Each source that holds some of the positions, with which of them, and where they are in its own storage."""
        for number, chosen in group_by_piece(self.cuts, positions):
            yield self.sources[number], chosen, positions[chosen] - self._starts[number]

    def read(self, starts: Array, stops: Array, columns: Sequence[int], in_a_pass: bool = False) -> Chunk:
        def read(number: int, starts: Array, stops: Array) -> Chunk:
            first = self._starts[number]
            return self._reader(number, columns).read(starts - first, stops - first, in_a_pass)

        return self.read_across(self.cuts, starts, stops, read)

    def read_one(self, position: int, columns: Sequence[int]) -> list[Any]:
        number = self._source_at(position)
        return self._reader(number, columns).read_one(position - self._starts[number])

    def holders(self, positions: Array, column: int) -> list[Holder]:
        found = []
        for number, chosen in group_by_piece(self.cuts, positions):
            reader = self._reader(number, [column])
            if (own := reader.conversion.column_of_items) is None:
                found.append(Holder(chosen, None, positions[chosen], column))
            else:
                own = self.sources[number].projection.columns[own]
                found.append(Holder(chosen, reader.table, positions[chosen] - self._starts[number], own))
        return found

    def streams(self, order: Order) -> bool:
        if isinstance(order, SourceOrder):
            # Stored sources that read alike share one Fetcher, which reads ahead from each into the next.
            table = self.sources[order.number].table
            return isinstance(table, ComposedTable) or table.costs != self.costs
        return isinstance(order, Mixture)

    def stream(self, extent: OrderExtent, columns: Sequence[int], threads: int, batch_size: int) -> Chunks:
        order = extent.order
        if isinstance(order, Mixture):
            reads = {own.number: self._reads_of(own, columns) for own in order.sources if own.length}
            sizes = [fixed_bytes(self.outline.columns[number]) for number in columns]
            # Windows that carry large fields are larger than their order says.
            is_usual = None not in sizes and sum(filter(None, sizes)) <= 4 * order.element_bytes
            bytes_at = None if is_usual else ReadPlanner(self, columns, threads).bytes_at
            return _mixed_chunks(self, extent, reads, bytes_at, threads, batch_size)
        assert isinstance(order, SourceOrder)
        return self._reader(order.number, columns).stream(order.base, extent.start, extent.stop, threads, batch_size)

    def _reads_of(self, order: SourceOrder, columns: Sequence[int]) -> _SourceReads:
        reader = self._reader(order.number, columns)
        # Each stream holds a read's worth of memory, so many sources are read in pieces even where that costs more.
        is_cheap = is_cheap_in_pieces(reader.table, order.base, one_of_many=len(self.sources) > MOST_STREAMS)
        return _SourceReads(
            partial(reader.stream, order.base), partial(reader.read_range, order.base) if is_cheap else None
        )
