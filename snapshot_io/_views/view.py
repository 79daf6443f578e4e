"""View: a table, a projection of its fields, and an order of its elements. OneField narrows one to a field."""

import hashlib
import json
import operator
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from itertools import repeat
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from snapshot_io._arrow.origins import Origins, joined_origins, origins_for, origins_from_json
from snapshot_io._base.caches import cached_property
from snapshot_io._base.profiling import to_user
from snapshot_io._base.threads import thread_count
from snapshot_io._catalog.labels import with_fields_renamed
from snapshot_io._columns import nests
from snapshot_io._columns.columns import Chunk, join_chunks
from snapshot_io._columns.containers import is_bool
from snapshot_io._columns.dtypes import Array
from snapshot_io._formats.listed_table import ListedTable
from snapshot_io._formats.table import Placement, Scannable, Table
from snapshot_io._order.base import Counted, Order, Stored
from snapshot_io._order.permutation import derive_key
from snapshot_io._order.round_robin import RoundRobin
from snapshot_io._read.batching import in_batches
from snapshot_io._read.fetching import Fetcher
from snapshot_io._schema.field_type import FieldType
from snapshot_io._schema.kinds.nullable import IS_PRESENT, NullableType
from snapshot_io._views.composed import ComposedTable, chunks_of
from snapshot_io._views.projection import Projection

_SAMPLED_POSITIONS = 64
_POSITIONS_AT_ONCE = 1 << 16
Arrange = Callable[[Order], Order]


if TYPE_CHECKING:
    from snapshot_io._views.split import HashSplit


class Lineage(NamedTuple):
    """The steps from a view's table to its order that `split` and `zip` have to know of."""

    shuffles: tuple[tuple[Order, Arrange], ...] = ()  # Each has the order before it, and what it did to that.
    parts: tuple[tuple["HashSplit", int], ...] = ()  # Each has a split, and the number of the part that was taken.
    may_repeat: bool = False

    def __or__(self, later: "Lineage") -> "Lineage":
        return Lineage(self.shuffles + later.shuffles, self.parts + later.parts, self.may_repeat or later.may_repeat)


_NO_STEPS = Lineage()


def _order_digest(order: Order) -> int:
    """A sample tells slices and shuffles apart, and the other orders have a digest of their own."""
    positions = np.linspace(0, order.length - 1, min(order.length, _SAMPLED_POSITIONS)).astype(np.int64)
    return derive_key(order.digest, order.length, order.locate(positions).tolist())


def written_order(placement: Placement) -> Order:
    raw_bytes = placement.raw_bytes if placement.order_bytes is None else placement.order_bytes
    if placement.block_starts is None:
        return Counted(placement.length, raw_bytes, placement.overlap)
    stored = Stored(placement.block_starts, raw_bytes)
    return RoundRobin(stored, placement.dealt_to) if len(placement.dealt_to) > 1 else stored


class View:
    """Some fields of a table, with its elements in some order.

    It never changes, and its arguments are already checked. With no `order`, it has all elements as written.
    """

    def __init__(
        self, projection: Projection, threads: int, order: Order | None = None, lineage: Lineage = _NO_STEPS
    ) -> None:
        self.table = projection.table
        self.projection = projection
        self.threads = threads
        self.lineage = lineage
        self.is_as_written = order is None
        # Found late, because TensorFlow's own files have to be read through for it.
        self.known_order = order

    @classmethod
    def whole(cls, table: Table, threads: int | None) -> "View":
        return cls(Projection(table), thread_count(threads, table.costs.parallel_reads))

    @property
    def order(self) -> Order:
        if self.known_order is None:
            self.known_order = written_order(self.table.placement())
        return self.known_order

    @property
    def is_whole_table(self) -> bool:
        return self.is_as_written and self.projection.is_whole

    @cached_property
    def fingerprint(self) -> str:
        """Tells views apart, and stays the same when their data is moved."""
        order = None if self.is_as_written else _order_digest(self.order)
        return f"{derive_key(self.table.fingerprint, self.projection.digest, order):016x}"

    @cached_property
    def elements_key(self) -> int:
        """Tells apart views with other elements or another order, whatever their fields and metadata."""
        if self.has_keyed_split:
            return derive_key(self.table.elements_key, self.digest_of_positions)
        return derive_key(self.table.elements_key, None if self.is_as_written else _order_digest(self.order))

    @property
    def has_keyed_split(self) -> bool:
        """Then its order's own digest depends on the other fields."""
        return any(split.field is not None for split, _ in self.lineage.parts)

    @cached_property
    def digest_of_positions(self) -> int:
        digest = hashlib.blake2b(digest_size=8)
        for positions in self.stored_positions():
            digest.update(positions.astype("<i8").data)
        return int.from_bytes(digest.digest(), "little")

    def metadata(self) -> dict[str, Any]:
        """What it brings to a join or a copy: the table's, with the class names of just its own fields."""
        return with_fields_renamed(self.projection.new_names(), json.loads(self.table.metadata_json))

    def table_columns(self, columns: Sequence[int]) -> list[int]:
        """The table's numbers for some of this view's columns."""
        return [self.projection.columns[number] for number in columns]

    def length(self) -> int:
        return self.table.length() if self.known_order is None else self.known_order.length

    def in_order(self, order: Order, step: Lineage = _NO_STEPS) -> "View":
        return View(self.projection, self.threads, order, self.lineage | step)

    def projected(self, projection: Projection) -> "View":
        return View(projection, self.threads, None if self.is_as_written else self.order, self.lineage)

    def family(self) -> Iterator["View"]:
        """The views that this one is made of, each after its own sources, and last this one."""
        for source in self.table.sources if isinstance(self.table, ComposedTable) else ():
            yield from source.family()
        yield self

    def stored_positions(self) -> Iterator[Array]:
        """The position in storage of every element, a few at a time."""
        for start in range(0, self.order.length, _POSITIONS_AT_ONCE):
            yield self.order.locate(np.arange(start, min(start + _POSITIONS_AT_ONCE, self.order.length)))

    def chunks(self, batch_size: int = 1) -> Generator[Chunk, None, None]:
        """All the elements, in chunks that end where batches do if that costs nothing."""
        columns = self.projection.columns
        if self.is_as_written and isinstance(self.table, Scannable):
            return self.table.scan(columns, self.threads)
        return chunks_of(self.table, self.order, columns, self.threads, batch_size)

    def gather(self, positions: Array) -> Chunk:
        """The elements at some positions of this view, of which there is at least one."""
        return Fetcher(self.table, self.projection.columns, self.threads).gather(self.order.locate(positions))

    def elements(self) -> Iterator[Any]:
        return self._elements_of(to_user(self.chunks()))

    def _elements_of(self, chunks: Generator[Chunk, None, None]) -> Iterator[Any]:
        with closing(chunks):
            for chunk in chunks:
                yield from self.projection.elements(chunk)

    def batches(
        self, size: int, drop_remainder: bool = False, sizes: Iterator[int] | None = None
    ) -> Generator[Any, None, None]:
        """`sizes` has that of each batch, where some differ from the usual `size`."""
        chunks = in_batches(self.chunks(size), sizes or repeat(size), self.projection.schema.columns, drop_remainder)
        return self._batches_of(to_user(chunks))

    def _batches_of(self, chunks: Generator[Chunk, None, None]) -> Generator[Any, None, None]:
        with closing(chunks):
            for chunk in chunks:
                yield self.projection.batch(chunk)

    def one_batch(self) -> Any:
        chunks = list(self.chunks())
        return self.projection.batch(join_chunks(chunks)) if chunks else self.projection.empty_batch()


def path_of(field: Any) -> nests.Path:
    """Raises TypeError unless `field` is a key, a position or a tuple of them."""
    path = field if isinstance(field, tuple) else (field,)
    if any(map(is_bool, path)):
        raise TypeError("a bool is no position")
    return tuple(key if isinstance(key, str) else operator.index(key) for key in path)


class OneField:
    """A single field of a view, such as the key of a split.

    `view` shows only that field, and `inner` is its type where it has a value. `argument` is for messages.
    """

    def __init__(self, view: View, field: Any, argument: str) -> None:
        try:
            path = path_of(field)
        except TypeError:
            raise TypeError(f"{argument} must name one field, as 'id' or ('meta', 'id') do, not {field!r}") from None
        self.view = view.projected(view.projection.select([path]))
        self.view.projection.refuse_opaque_fields()
        self.path = view.projection.resolved([path])[0]
        self.inner: FieldType = self.view.projection.schema.root.without_gaps()
        self._depth = 0
        while self._depth < len(self.path) and self.inner.members:
            self.inner = self.inner.fields[0].without_gaps()
            self._depth += 1

    @property
    def is_in_a_list(self) -> bool:
        """Then `inner` is the type of that list."""
        return self._depth < len(self.path)

    def values_in(self, chunk: Chunk) -> tuple[Any, Array]:
        """For a chunk of `view`: a batch of the values that are there, with no gaps, and which rows have them."""
        field, columns, rows = self.view.projection.schema.root, chunk.columns, np.arange(chunk.size)
        for depth in range(self._depth + 1):
            if isinstance(field, NullableType):
                states, columns, _ = field.unwrapped(columns)
                field, rows = field.inner, rows[states == IS_PRESENT]
            if depth < self._depth:
                (field,) = field.fields
        return field.batch(columns), rows


def origins_of(view: View) -> Origins:
    table, outline = view.table, view.projection.outline
    known: Origins = {}
    if isinstance(table, ListedTable):
        known = origins_from_json(table.record.manifest.arrow_columns)
    elif isinstance(table, ComposedTable) and table.kind != "pack":
        known = joined_origins(map(origins_of, table.sources))
        known = {name: origin for name, origin in known.items() if name not in table.changed_keys}
    if outline.spec is None and table.stated_length == 0:
        return known  # A table with no rows has left no spec.
    names = view.projection.new_names() if view.projection.renames else {}
    known = {new: origin for name, origin in known.items() if (new := names.get(name, name)) is not None}
    return origins_for(outline.root, known if view.projection.keeps_names else {})
