"""Tables that are made of views, and the functions that read any table in any order.

The Fetcher reads such a table like any other, piece by piece. But where a long extent of a view goes straight through
its sources, each of them is streamed, in the way that suits it: a shuffled one window by window, for example.
"""

import json
from collections.abc import Collection, Generator, Sequence
from itertools import groupby
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from snapshot_io._base.allocator import RECYCLER
from snapshot_io._base.caches import cached_property
from snapshot_io._base.limits import MIB
from snapshot_io._catalog.labels import joined_metadata
from snapshot_io._columns.columns import Chunk, fixed_bytes
from snapshot_io._columns.containers import ranges_joined
from snapshot_io._columns.dtypes import INT64, Array
from snapshot_io._formats.table import Blocks, Info, Placement, ReadCosts, Table
from snapshot_io._order.base import INDEX_BYTES, Counted, EvenCuts, Order, OrderExtent, joined, joined_spans, sliced
from snapshot_io._order.permutation import derive_key
from snapshot_io._read.fetching import Fetcher

if TYPE_CHECKING:
    from snapshot_io._views.view import View

Chunks = Generator[Chunk, None, None]

_NAMES_SHOWN = 4


class ComposedTable(Table):
    """A table whose elements come from other views.

    `settings` are whatever decides its elements besides the sources.
    """

    changed_keys: Collection[Any] = ()  # The keys of its sources whose types it doesn't keep.

    def __init__(self, kind: str, sources: Sequence["View"], *settings: object) -> None:
        self.kind = kind
        self.sources = sources
        self._settings = settings
        names = [source.table.name for source in sources]
        self.name = f"{kind}({', '.join(names[:_NAMES_SHOWN] + ['...'] * (len(names) > _NAMES_SHOWN))})"
        metadata = {f"snapshot {number} ({names[number]})": source.metadata() for number, source in enumerate(sources)}
        self.metadata_json = json.dumps(joined_metadata(metadata))
        costs = [source.table.costs for source in sources]
        self.costs = ReadCosts(
            parallel_reads=max(cost.parallel_reads for cost in costs),
            task_bytes=max(cost.task_bytes for cost in costs),
            reads_parts_of_blocks=all(cost.reads_parts_of_blocks for cost in costs),
            decodes_in_python=all(cost.decodes_in_python for cost in costs),
            gathers=all(cost.gathers for cost in costs),
        )

    @cached_property
    def fingerprint(self) -> str:  # type: ignore[override]
        return f"{derive_key(self.kind, *self._settings, *(source.fingerprint for source in self.sources)):016x}"

    @property
    def elements_key(self) -> str:
        return f"{derive_key(self.kind, *self._settings, *(source.elements_key for source in self.sources)):016x}"

    def has_one_size(self, columns: Sequence[int]) -> bool:
        return all(fixed_bytes(self.outline.columns[number]) is not None for number in columns)

    def stored_tables(self) -> list[Table]:
        """Those that its elements come from, each once."""
        tables = [source.table for source in self.sources]
        nested = [table.stored_tables() if isinstance(table, ComposedTable) else [table] for table in tables]
        return list({table.fingerprint: table for own in nested for table in own}.values())

    def info(self) -> Info:
        infos = [table.info() for table in self.stored_tables()]

        def distinct(name: str) -> str:
            return ", ".join(filter(None, dict.fromkeys(getattr(info, name) for info in infos)))

        return Info(
            path=distinct("path"),
            format=distinct("format"),
            version=max(info.version for info in infos),
            compression=distinct("compression"),
            num_elements=sum(info.num_elements for info in infos),
            num_shards=sum(info.num_shards for info in infos),
            stored_bytes=sum(info.stored_bytes for info in infos),
            run_id=distinct("run_id"),
            created=max((info.created for info in infos if info.created), default=None),
            graph_hash=distinct("graph_hash"),
            notes=tuple(dict.fromkeys(note for info in infos for note in info.notes)),
            revision=infos[0].revision if len(infos) == 1 else None,
        )

    def streams(self, order: Order) -> bool:
        """Whether `stream` is the way to read an extent of this order."""
        return False

    def stream(self, extent: OrderExtent, columns: Sequence[int], threads: int, batch_size: int) -> Chunks:
        return Fetcher(self, columns, threads).chunks(part_of(*extent), batch_size)


class ComputedTable(ComposedTable):
    """A composed table whose elements are stored nowhere.

    Its one file and its blocks only tell a reader how much to ask for at once.
    """

    element_bytes: float

    @property
    def block_length(self) -> int:
        return max(1, int(MIB / (self.element_bytes + INDEX_BYTES)))

    def placement(self) -> Placement:
        length = self.length()
        return Placement(np.array([0, length] if length else [0]), round(length * self.element_bytes))

    def blocks_in(self, files: Sequence[int]) -> list[Blocks]:
        starts = cast(Array, EvenCuts(self.length(), self.block_length))
        return [Blocks(starts, lambda own: (starts[own + 1] - starts[own]) * self.element_bytes)] * len(files)


def chunks_of(table: Table, order: Order, columns: Sequence[int], threads: int, batch_size: int = 1) -> Chunks:
    """All the elements of an order, in chunks that end where batches do if that costs nothing."""
    if not isinstance(table, ComposedTable):
        return Fetcher(table, columns, threads).chunks(order, batch_size)
    return _chunks_by_extent(table, order, columns, threads, batch_size)


def _chunks_by_extent(
    table: ComposedTable, order: Order, columns: Sequence[int], threads: int, batch_size: int
) -> Chunks:
    for streams, extents in groupby(order.extents(0, order.length), lambda extent: table.streams(extent.order)):
        if streams:
            for extent in extents:
                with RECYCLER:
                    yield from table.stream(extent, columns, threads, batch_size)
        else:
            fetched = joined([part_of(*extent) for extent in extents])
            yield from Fetcher(table, columns, threads).chunks(fetched, batch_size)


def chunk_length(wanted: float, batch_size: int) -> int:
    """Whole batches need no second copy. A batch that is very large may be meant as "everything"."""
    if batch_size > 16 * wanted:
        return max(1, int(wanted))
    return max(1, round(wanted / batch_size)) * batch_size


def part_of(order: Order, start: int, stop: int) -> Order:
    return sliced(order, range(start, stop))


def is_cheap_in_pieces(table: Table, order: Order, one_of_many: bool = False) -> bool:
    """Whether reading an order range by range costs no more than reading it as a stream."""
    is_cheap = table.costs.reads_parts_of_blocks if one_of_many else table.costs.gathers
    return (
        is_cheap
        and not isinstance(table, ComposedTable)
        and all(isinstance(extent.order, Counted) for extent in order.extents(0, order.length))
    )


def read_in_order(
    table: Table, order: Order, starts: Array, stops: Array, columns: Sequence[int], in_a_pass: bool
) -> Chunk:
    """`Table.read`, for ranges of an order."""
    is_scattered = len(starts) > 1 and (stops - starts).max() == 1
    spans = None if is_scattered else joined_spans(order.plan_stretches(starts, stops))
    if spans is None:
        positions = order.locate(starts if is_scattered else ranges_joined(starts, stops))
    else:
        starts, stops = np.array(spans.stretches, INT64).T
        if spans.picks is None:
            return table.read(starts, stops, columns, in_a_pass)
        # So each element of a mix is copied straight to its place.
        positions = ranges_joined(starts, stops)[spans.picks]
    return table.read(positions, positions + 1, columns, in_a_pass)
