"""The table under `windows`: every run of some steps in each element of a view, which is called a recording here.

Its index has the number of each recording's first window. A window is a range of items in each column of the fields
that are cut, and `Table.read_items` reads only those. The other fields are read once for each recording in a read.
"""

import bisect
import math
from array import array
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from snapshot_io._base.caches import Cache, cached_property
from snapshot_io._base.errors import SpecError
from snapshot_io._base.limits import KIB
from snapshot_io._columns import dtypes
from snapshot_io._columns.columns import Chunk, Column, TensorSpec, fixed_bytes, flat_values, is_fixed, row_sizes
from snapshot_io._columns.containers import VarLen, offsets_of, ranges_joined
from snapshot_io._columns.dtypes import INT64, Array
from snapshot_io._formats.table import Placement, join
from snapshot_io._order.permutation import derive_key
from snapshot_io._order.selection import digest_of
from snapshot_io._schema.field_type import FieldType
from snapshot_io._schema.kinds import ListType, RecordType, TensorType, WrapperType
from snapshot_io._schema.schema import Schema
from snapshot_io._schema.statistics import ShapeStatistics
from snapshot_io._views.composed import ComputedTable
from snapshot_io._views.sequences import SequenceField, common_lengths
from snapshot_io._views.view import View

START = "start"
_SAMPLED_WINDOWS = 32
# A recording's other fields are kept for its later windows if they are this large.
_WORTH_KEEPING = 16 * KIB


def fields_to_cut(view: View, names: Sequence[Any]) -> list[SequenceField]:
    """Each once. A dict or a tuple stands for all the fields in it."""
    found: dict[int, SequenceField] = {}

    def add(name: Any) -> None:
        field = SequenceField(view, name)
        for key in field.inner.members:
            add((*field.path, key))
        if field.has_steps:
            found[field.columns[-1]] = field
        elif not field.inner.members:
            raise SpecError(
                f"windows() can cut arrays and lists, but {field.name} is {field.inner.spec}. Name only fields that "
                "have an item for each step"
            )

    for name in names:
        add(name)
    return [found[column] for column in sorted(found)]


class _Windows(NamedTuple):
    """Some windows: their recordings, each once and as positions in storage, and which of those each is from."""

    recordings: Array
    rows: Array
    starts: Array
    length: int

    @property
    def positions(self) -> Array:
        return np.asarray(self.recordings[self.rows])


class _Origin(NamedTuple):
    """The source of one of the table's columns: the column with this `number` in a field that is cut or unchanged.

    `columns` are those of the recordings' table for that whole field. The column `start` has none.
    """

    columns: Sequence[int]
    number: int = 0
    cut: SequenceField | None = None
    pooled: FieldType | None = None  # The type of an unchanged field, if it is stored as pools.


class _Plain(NamedTuple):
    """The quick way to one window, if each of its values is a stored one, or some items in a fixed shape."""

    cut: tuple[int, ...]  # The columns with those items.
    widths: list[int]  # The items in a step of each.
    shapes: list[tuple[int, ...]]
    places: list[int]  # Of each value, among those that are cut, then the unchanged ones, and then the start.


class _Selection(NamedTuple):
    """The way to some of the table's columns."""

    origins: list[_Origin]
    unchanged: tuple[int, ...]  # The columns that are read whole.
    are_large: bool  # Whether those are worth keeping.
    plain: _Plain | None


class WindowTable(ComputedTable):
    """The windows of a view. `fields` are cut, and have the same length in each recording."""

    def __init__(self, view: View, fields: Sequence[SequenceField], length: int, step: int) -> None:
        super().__init__("windows", [view], length, step)
        root = view.projection.schema.root
        if not root.is_dict:
            raise SpecError(
                f"windows() adds the key {START!r}, so it needs elements that are dicts, but these are {root.spec}. "
                "Write them as dicts, or for TensorFlow's files name their components with open(structure=...)"
            )
        if START in root.members:
            raise ValueError(
                f"windows() adds the key {START!r} itself, and these elements have one. Give theirs another name "
                f"first, as in rename({{{START!r}: 'offset'}}), or leave it out with select()"
            )
        self.fields, self._length, self._step = fields, length, step
        self.changed_keys = {field.path[0] for field in fields}
        self.fingerprint = f"{derive_key(self.fingerprint, [field.columns[-1] for field in fields]):016x}"
        self._lay_out(root, view.projection.columns)
        counts, num_steps = [np.empty(0, INT64)], 0
        for lengths in common_lengths(fields):
            counts.append(np.maximum((lengths - length) // step + 1, 0))
            num_steps += int(lengths.sum())
        # Each recording's first window, and then their number. This gives plain ints, which one read finds quicker.
        self._firsts = array("q", offsets_of(np.concatenate(counts)).tobytes())
        self.stated_length = self._firsts[-1]
        # Shuffles go by a window's share of its recording, which no choice or revision of the fields changes.
        self._order_bytes = round(self.length() * length * view.order.element_bytes * view.length() / max(1, num_steps))
        self._selections: Cache[_Selection] = Cache()
        self._kept: Cache[Chunk] = Cache()

    def of(self, view: View) -> "WindowTable":
        """The same windows, of a view with the same fields."""
        return WindowTable(view, [SequenceField(view, field.path) for field in self.fields], self._length, self._step)

    def is_unchanged(self, column: int) -> bool:
        """Whether it is the same in all the windows of a recording."""
        return bool(self._origins[column].columns) and not self._origins[column].cut

    def _lay_out(self, root: FieldType, columns: Sequence[int]) -> None:
        members, origins = dict(root.members), {START: [_Origin(())]}
        for key, (member, own) in root.by_key(columns).items():
            members[key], origins[key] = self._in_a_window(member, own, is_pooled=False)
        members[START] = TensorType(TensorSpec((), INT64), root.is_declared)
        self.outline = Schema(RecordType({}, members, root.is_declared))
        self._origins = [origin for key in self.outline.root.keys for origin in origins[key]]

    def _in_a_window(
        self, field: FieldType, columns: Sequence[int], is_pooled: bool
    ) -> tuple[FieldType, list[_Origin]]:
        """A recording with a window has all the fields that are cut, so those and the dicts around them lose None."""
        cut = [own for own in self.fields if own.columns[-1] in columns]
        inner, numbers = field.without_gaps(), range(len(field.columns))
        if not cut:
            return field, [_Origin(columns, n, pooled=field) if is_pooled else _Origin([columns[n]]) for n in numbers]
        if not inner.members:
            window = self._window_type(inner)
            return window, [_Origin(cut[0].columns, number, cut[0]) for number in range(len(window.columns))]
        first, is_pooled = int(inner is not field), is_pooled or inner is not field
        members, origins = [], []
        for member in inner.fields:
            end = first + len(member.pools if is_pooled else member.columns)
            window, own = self._in_a_window(member, columns[first:end], is_pooled)
            members.append(window)
            origins += own
            first = end
        return inner.with_fields(members), origins

    def _window_type(self, field: FieldType) -> FieldType:
        if not isinstance(field, TensorType):
            return field
        shapes = ShapeStatistics.of((self._length, *shape[1:]) for shape in field.shapes.by_rank or [()])
        return field.having(shapes, field.seen, field.is_declared)

    @property
    def elements_key(self) -> str:
        return f"{super().elements_key} {digest_of(np.asarray(self._firsts))} {self._order_bytes}"

    def placement(self) -> Placement:
        return self._placement

    @cached_property
    def _placement(self) -> Placement:
        overlap = -(-self._length // self._step)
        return super().placement()._replace(order_bytes=self._order_bytes, overlap=overlap)

    @cached_property
    def element_bytes(self) -> float:  # type: ignore[override]
        return sum(self._column_bytes)

    @cached_property
    def _column_bytes(self) -> list[float]:
        """The size of each column in a window. Where that varies, it is the largest in a sample."""
        sizes = list(map(fixed_bytes, self.outline.columns))
        if None not in sizes or not self.length():
            return [size or 0 for size in sizes]
        sample = self._find(np.linspace(0, self.length() - 1, _SAMPLED_WINDOWS).astype(INT64)).recordings
        table, shares = self.sources[0].table, self._length / self.fields[0].lengths(sample)

        def measured(origin: _Origin) -> float:
            column = origin.columns[origin.number if isinstance(origin.cut and origin.cut.inner, ListType) else -1]
            dtype = table.outline.columns[column].dtype
            is_string = dtypes.is_string(dtype)
            own = np.abs(table.shapes(sample, column, is_string)).prod(axis=1) * (1 if is_string else dtype.itemsize)
            return float((own * shares if origin.cut else own).max())

        varying = [origin for origin, size in zip(self._origins, sizes, strict=True) if size is None]
        found = iter(self.side_by_side([partial(measured, origin) for origin in varying]))
        return [next(found) if size is None else size for size in sizes]

    def _find(self, positions: Array) -> _Windows:
        firsts = np.asarray(self._firsts)
        numbers = firsts.searchsorted(positions, "right") - 1
        recordings, rows = np.unique(self.sources[0].order.locate(numbers), return_inverse=True)
        return _Windows(recordings, rows, (positions - firsts[numbers]) * self._step, self._length)

    def _selection(self, columns: Sequence[int]) -> _Selection:
        key = tuple(columns)
        return self._selections.get(key) or self._selections.put(key, self._select(columns))

    def _select(self, columns: Sequence[int]) -> _Selection:
        origins = [self._origins[number] for number in columns]
        unchanged = tuple(sorted({column for origin in origins if not origin.cut for column in origin.columns}))
        size = sum(self._column_bytes[number] for number in columns if not self._origins[number].cut)
        cut = [origin.cut for origin in origins if origin.cut]
        widths = [field.width for field in cut if field.width]
        if size >= _WORTH_KEEPING or len(widths) < len(cut) or any(origin.pooled for origin in origins):
            return _Selection(origins, unchanged, size >= _WORTH_KEEPING, None)
        own = tuple(field.columns[-1] for field in cut)
        places = [(own + unchanged).index(origin.columns[-1]) if origin.columns else -1 for origin in origins]
        shapes = [(self._length, *field.inner.spec.shape[1:]) for field in cut]
        return _Selection(origins, unchanged, False, _Plain(own, widths, shapes, places))

    def read(self, starts: Array, stops: Array, columns: Sequence[int], in_a_pass: bool = False) -> Chunk:
        selection, windows = self._selection(columns), self._find(ranges_joined(starts, stops))
        reads: list[Callable[[], Any]] = [partial(self._read_unchanged, windows, selection)]
        ranges: dict[SequenceField, list[Array]] = {}
        for _, number, field, _ in selection.origins:
            if field is not None and isinstance(field.inner, ListType):
                if field not in ranges:
                    ranges[field] = list(_ListCutter(field, windows).ranges())
                reads.append(partial(_pool_of, field, windows, number, ranges[field]))
            elif field is not None:
                reads.append(partial(_arrays_of, field, windows))
        unchanged, *cut = self.side_by_side(reads)

        def column(origin: _Origin) -> Any:
            if origin.cut:
                return cut.pop(0)
            own = [unchanged[number] for number in origin.columns]
            if origin.pooled:
                return origin.pooled.unpooled(map(flat_values, own), len(windows.rows))[origin.number]
            return own[0] if own else windows.starts

        return Chunk(len(windows.rows), list(map(column, selection.origins)))

    def _read_unchanged(self, windows: _Windows, selection: _Selection) -> dict[int, Column]:
        table, columns, recordings = self.sources[0].table, selection.unchanged, windows.recordings
        if not columns:
            return {}
        if selection.are_large:
            found = {position: self._kept.get((position, columns)) for position in recordings.tolist()}
            if len(unknown := recordings[[chunk is None for chunk in found.values()]]):
                read = table.read(unknown, unknown + 1, columns)
                for row, position in enumerate(unknown.tolist()):
                    own = read.take(np.array([row]))
                    weight = sum(int(row_sizes(column)[0]) for column in own.columns)
                    found[position] = self._kept.put((position, columns), own, weight)
            chunk = join([own for own in found.values() if own is not None])
        else:
            chunk = table.read(recordings, recordings + 1, columns)
        return dict(zip(columns, chunk.take(windows.rows).columns, strict=True))

    def read_one(self, position: int, columns: Sequence[int]) -> list[Any]:
        (_, unchanged, _, plain), source, firsts = self._selection(columns), self.sources[0], self._firsts
        if plain is None:
            return super().read_one(position, columns)
        number = bisect.bisect_right(firsts, position) - 1
        recording, start = source.order.locate_one(number), (position - firsts[number]) * self._step
        bounds: list[int] = []
        for width in plain.widths:
            bounds += start * width, (start + self._length) * width
        items = source.table.read_items_of_one(recording, plain.cut, bounds) if bounds else []
        values: list[Any] = [*map(np.ndarray.reshape, items, plain.shapes)]
        if unchanged:
            values += source.table.read_one(recording, unchanged)
        values.append(np.int64(start))
        return [*map(values.__getitem__, plain.places)]


def _arrays_of(field: SequenceField, windows: _Windows) -> Column:
    """The column of an array field."""
    read = partial(field.view.table.read_items, windows.positions, field.columns[-1])
    starts, stops = windows.starts, windows.starts + windows.length
    if field.width is not None:
        shape = (len(starts), windows.length, *field.inner.spec.shape[1:])
        return read(starts * field.width, stops * field.width).reshape(shape)
    shapes = field.shapes(windows.recordings)[windows.rows]
    widths = np.abs(shapes[:, 1:]).prod(axis=1)
    shapes[:, 0] = windows.length
    return VarLen(read(starts * widths, stops * widths), shapes)


def _pool_of(field: SequenceField, windows: _Windows, number: int, ranges: list[Array]) -> Column:
    """One column of a list field. `ranges` are those of its pools."""
    if not number:
        return np.full(len(windows.rows), windows.length, INT64)
    starts, stops = ranges[number - 1]
    items = field.view.table.read_items(windows.positions, field.columns[number], starts, stops)
    return VarLen(items, (stops - starts)[:, None])


class _ListCutter:
    """A finder of the items that some windows of a list have in each of its pools.

    Where steps differ in size, it reads the recordings' pools of counts and dimensions to add those up.
    """

    def __init__(self, field: SequenceField, windows: _Windows) -> None:
        self._field = field
        self._windows = windows

    def ranges(self) -> Iterator[Array]:
        """For each pool: a row of the starts, and one of the stops."""
        starts = self._windows.starts
        bounds = np.stack([starts, starts + self._windows.length])
        return self._ranges(self._field.inner.fields[0], iter(self._field.columns[1:]), bounds)

    def _ranges(self, field: FieldType, pools: Iterator[int], bounds: Array) -> Iterator[Array]:
        """`bounds` count values of this type."""
        if isinstance(field, WrapperType):
            own = self._whole(next(pools))
            yield bounds
            bounds = self._added_up(field.counts(own.values), own.offsets, bounds)
        for inner in field.fields:
            yield from self._ranges(inner, pools, bounds)
        for spec in () if field.fields else field.columns:
            yield from self._array_ranges(spec, pools, bounds)
            next(pools)

    def _array_ranges(self, spec: TensorSpec, pools: Iterator[int], bounds: Array) -> Iterator[Array]:
        """It leaves the last of the pools, which has the items."""
        if spec.shape is None:
            ranks, dimensions = self._whole(next(pools)), self._whole(next(pools))
            yield from (bounds, self._added_up(ranks.values, ranks.offsets, bounds))
            sizes = VarLen(dimensions.values, ranks.values[:, None]).to_padded(1).prod(axis=1)
            yield self._added_up(sizes, ranks.offsets, bounds)
        elif rank := len(spec.shape):
            column = next(pools)
            yield bounds * rank
            if is_fixed(spec.shape):
                yield bounds * math.prod(size or 0 for size in spec.shape)
            else:
                own = self._whole(column)
                yield self._added_up(own.values.reshape(-1, rank).prod(axis=1), own.offsets // rank, bounds)
        else:
            yield bounds

    def _whole(self, pool: int) -> VarLen:
        return self._field.vectors(self._windows.recordings, pool)

    def _added_up(self, sizes: Array, offsets: Array, bounds: Array) -> Array:
        """The items before some values. `sizes` has those of all the values, and `offsets` each recording's first."""
        before, firsts = offsets_of(sizes), offsets[self._windows.rows]
        return np.asarray(before[firsts + bounds] - before[firsts])
