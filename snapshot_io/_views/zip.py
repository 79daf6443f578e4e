"""The table under a zip: the fields of equally long views, side by side."""

from collections.abc import Sequence
from functools import partial
from itertools import groupby
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from snapshot_io._base.caches import Cache
from snapshot_io._columns.columns import Chunk
from snapshot_io._columns.dtypes import Array
from snapshot_io._formats.table import Blocks, Holder, Placement
from snapshot_io._order.base import Counted, Order, OrderExtent
from snapshot_io._read.fetching import ChunkCursor, threads_for_each
from snapshot_io._schema.field_type import FieldType
from snapshot_io._schema.kinds.record import RecordType
from snapshot_io._schema.schema import Schema
from snapshot_io._views.composed import (
    Chunks,
    ComputedTable,
    chunks_of,
    is_cheap_in_pieces,
    part_of,
    read_in_order,
)
from snapshot_io._views.view import View


class _Selection(NamedTuple):
    """The sources that have some wanted columns, each with the numbers of those in its table."""

    sources: list[tuple[View, list[int]]]
    places: list[int]  # Of each wanted column, among those of one source after another.

    def arranged(self, by_source: Sequence[Sequence[Any]]) -> list[Any]:
        columns = [column for own in by_source for column in own]
        return [columns[place] for place in self.places]

    def chunk(self, size: int, chunks: Sequence[Chunk]) -> Chunk:
        return Chunk(size, self.arranged([chunk.columns for chunk in chunks]))


class ZipTable(ComputedTable):
    """The fields of several views, side by side. `records` are their types: dicts with no key in common."""

    def __init__(self, sources: Sequence[View], records: Sequence[RecordType]) -> None:
        super().__init__("zip", sources)
        self.stated_length = sources[0].length()
        self.element_bytes = sum(source.order.element_bytes for source in sources)
        self._overlap = max(source.order.overlap for source in sources)
        is_declared = all(record.is_declared for record in records)
        members: dict[str, FieldType] = {}
        owners: dict[str, list[tuple[int, int]]] = {}
        for number, record in enumerate(records):
            members |= (record.declared(False) if record.is_declared and not is_declared else record).members
            for key, (_, own) in zip(record.keys, record.by_field(range(len(record.columns))), strict=True):
                owners[key] = [(number, column) for column in own]
        root = RecordType({}, members, is_declared)
        self.outline = Schema(root)
        self._owners = [owner for key in root.keys for owner in owners[key]]  # A source and its column, for each.
        self._selections: Cache[_Selection] = Cache()
        largest = max(sources, key=lambda source: source.order.element_bytes)
        # The blocks of a source that is read as it is stored say how large its elements are, and where reads best end.
        self._leader = largest if isinstance(largest.order, Counted) else None

    def placement(self) -> Placement:
        own = super().placement()._replace(overlap=self._overlap)
        return own if self._leader is None else own._replace(file_starts=self._leader.table.placement().file_starts)

    def blocks_in(self, files: Sequence[int]) -> list[Blocks]:
        if self._leader is None:
            return super().blocks_in(files)
        others = self.element_bytes - self._leader.order.element_bytes

        def raw_bytes(own: Blocks, numbers: Array) -> Array:
            return np.asarray(own.raw_bytes(numbers) + (own.starts[numbers + 1] - own.starts[numbers]) * others)

        return [Blocks(own.starts, partial(raw_bytes, own)) for own in self._leader.table.blocks_in(files)]

    def _selection(self, columns: Sequence[int]) -> _Selection:
        key = tuple(columns)
        return self._selections.get(key) or self._selections.put(key, self._select(columns))

    def _select(self, columns: Sequence[int]) -> _Selection:
        wanted = sorted({self._owners[column] for column in columns})
        sources = []
        for number, owners in groupby(wanted, itemgetter(0)):
            source = self.sources[number]
            sources.append((source, source.table_columns([column for _, column in owners])))
        places = {owner: place for place, owner in enumerate(wanted)}
        return _Selection(sources, [places[self._owners[column]] for column in columns])

    def read(self, starts: Array, stops: Array, columns: Sequence[int], in_a_pass: bool = False) -> Chunk:
        selection = self._selection(columns)
        reads = [
            partial(read_in_order, source.table, source.order, starts, stops, own, in_a_pass)
            for source, own in selection.sources
        ]
        return selection.chunk(int((stops - starts).sum()), self.side_by_side(reads))

    def read_one(self, position: int, columns: Sequence[int]) -> list[Any]:
        selection = self._selection(columns)
        return selection.arranged(
            [source.table.read_one(source.order.locate_one(position), own) for source, own in selection.sources]
        )

    def holders(self, positions: Array, column: int) -> list[Holder]:
        ((source, (own,)),) = self._selection([column]).sources
        return [Holder(np.arange(len(positions)), source.table, source.order.locate(positions), own)]

    def streams(self, order: Order) -> bool:
        knows_sizes = self._leader is not None or self.has_one_size(range(len(self.outline.columns)))
        is_cheap = knows_sizes and all(is_cheap_in_pieces(source.table, source.order) for source in self.sources)
        return isinstance(order, Counted) and not is_cheap

    def stream(self, extent: OrderExtent, columns: Sequence[int], threads: int, batch_size: int) -> Chunks:
        selection = self._selection(columns)
        threads = threads_for_each(threads, len(selection.sources))
        cursors = [
            ChunkCursor(
                chunks_of(source.table, part_of(source.order, extent.start, extent.stop), own, threads, batch_size)
            )
            for source, own in selection.sources
        ]
        left = extent.stop - extent.start
        try:
            while left:
                size = min((cursor.ready() for cursor in cursors), default=min(left, self.block_length))
                yield selection.chunk(size, [cursor.take(size)[0] for cursor in cursors])
                left -= size
        finally:
            for cursor in cursors:
                cursor.close()
