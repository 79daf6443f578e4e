"""The tables under a pack: rows of one length, filled with the sequences of some fields. Their layout may never change.

`Sequences` reads the fields. `EndToEndTable` cuts their items into rows wherever a row is full, and `WholeTable` keeps
each sequence in one row, by the bin packing of `fill_bins`.
"""

import bisect
from abc import abstractmethod
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from functools import partial
from itertools import chain, pairwise
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from snapshot_io._base.caches import Cache, cached_property
from snapshot_io._base.errors import SpecError
from snapshot_io._base.limits import KIB
from snapshot_io._base.threads import run_ahead
from snapshot_io._columns import nests
from snapshot_io._columns.columns import Chunk, TensorSpec, as_varlen, fixed_bytes
from snapshot_io._columns.containers import filled_with, offsets_of, ranges_joined
from snapshot_io._columns.dtypes import INT64, Array
from snapshot_io._formats.table import join
from snapshot_io._kernels import compiled
from snapshot_io._order.base import GATHER_BYTES, Counted, Order, OrderExtent, SpanGroup
from snapshot_io._order.selection import Indexed, digest_of
from snapshot_io._read.fetching import ChunkCursor
from snapshot_io._schema.schema import Schema
from snapshot_io._views.composed import Chunks, ComputedTable, chunk_length, chunks_of, part_of, read_in_order
from snapshot_io._views.sequences import SequenceField, common_lengths
from snapshot_io._views.view import View

# The last bin of a group may be nearly empty, and this makes that a small loss.
_BINS_IN_A_GROUP = 256
_LEAST_STRETCH = 256
_MAX_STRETCHES = 1 << 20
# Sequences are read in pieces where that spares this much.
_WORTH_A_READ = 128 * KIB
_INT32 = np.dtype(np.int32)
_ADDED_KEYS = ("segment_ids", "positions")


class Items(NamedTuple):
    """The items and the lengths of some sequences."""

    values: list[Array]  # For each field: their items, end to end along the first axis.
    lengths: Array


class Sequences:
    """A reader of the fields that are packed, which are equally long. Positions are those of the view."""

    def __init__(self, view: View, names: Sequence[Any]) -> None:
        self.fields = [SequenceField(view, name) for name in names]
        for field in self.fields:
            spec = field.inner.spec
            if not field.width or spec.dtype.kind not in "biufcV" or spec.dtype.names:
                raise SpecError(
                    "pack() needs a field of number arrays in which only the first axis varies, such as token ids, "
                    f"but {field.name} is {spec}"
                )
        self.keys = [nests.path_name(field.path) for field in self.fields]
        if not self.keys or len(set(self.keys)) < len(self.keys):
            raise ValueError(f"pack() needs at least one field, and each only once, not {names}")
        self.view = view.projected(view.projection.select([field.path for field in self.fields]))
        self.specs = [TensorSpec(field.inner.spec.shape[1:], field.inner.spec.dtype) for field in self.fields]
        self.item_bytes = sum(fixed_bytes(spec) or 0 for spec in self.specs)
        lengths = {field.common_length for field in self.fields}
        self.common_length = lengths.pop() if len(lengths) == 1 else None
        # Which of the view's columns each field has.
        self._columns = [list(map(self.view.projection.columns.index, f.view.projection.columns)) for f in self.fields]

    def fills(self, fill: Any) -> list[Array]:
        """The padding of each field, from a user's one value or dict."""
        values = [fill] * len(self.keys)
        if isinstance(fill, Mapping):
            by_key = {nests.path_name(key if isinstance(key, tuple) else (key,)): value for key, value in fill.items()}
            if len(fill) != len(self.keys) or set(by_key) != set(self.keys):
                raise ValueError(f"fill needs a value for each of the fields {self.keys}, but it has {list(fill)}")
            values = [by_key[key] for key in self.keys]
        fills = []
        for field, spec, value in zip(self.fields, self.specs, values, strict=True):
            try:
                if np.ndim(value):
                    raise ValueError(f"fill must be a single number, or a dict with one for each field, not {value!r}")
                fills.append(filled_with((), value, np.empty(0, spec.dtype)))
            except ValueError as error:
                raise ValueError(f"For {field.name}, {error}") from None
        return fills

    def items_in(self, chunk: Chunk) -> Items:
        values, lengths = [], np.zeros(chunk.size, np.int64)
        for field, own in zip(self.fields, self._columns, strict=True):
            batch, rows = field.values_in(Chunk(chunk.size, [chunk.columns[number] for number in own]))
            arrays = as_varlen(batch)
            lengths[rows] = arrays.shapes[:, 0]
            values.append(arrays.values.reshape(-1, *field.inner.spec.shape[1:]))
        return Items(values, lengths)

    def read(self, starts: Array, stops: Array, in_a_pass: bool) -> Items:
        view = self.view
        return self.items_in(read_in_order(view.table, view.order, starts, stops, view.projection.columns, in_a_pass))

    def pieces(self, positions: Array, starts: Array, stops: Array) -> Items:
        """The items [start, stop) of some sequences, which may repeat."""
        table, stored = self.view.table, self.view.order.locate(positions)

        def read(field: SequenceField) -> Array:
            items = table.read_items(stored, field.columns[-1], starts * field.width, stops * field.width)
            return items.reshape(-1, *field.inner.spec.shape[1:])

        return Items(table.side_by_side([partial(read, field) for field in self.fields]), stops - starts)

    def lengths(self, positions: Array) -> Array:
        return self.fields[0].lengths(self.view.order.locate(positions))

    def chunks(self, order: Order, threads: int) -> Chunks:
        """`order` is one of the view's table."""
        return chunks_of(self.view.table, order, self.view.projection.columns, threads)

    def all_lengths(self) -> Iterator[Array]:
        return common_lengths(self.fields)


class _ItemIndex:
    """An index from the number of an item to the sequence that has it.

    It knows where each stretch of sequences begins, and reads the lengths within one when it needs them.
    """

    def __init__(self, sequences: Sequences) -> None:
        self._sequences = sequences
        self._offsets: Cache[Array] = Cache()

    def __getstate__(self) -> dict[str, Any]:
        # Otherwise each process that gets a copy would count the items again.
        return {"num_items": self.num_items, **vars(self)}

    @cached_property
    def num_items(self) -> int:
        common = self._sequences.common_length
        return int(self._items_before[-1]) if common is None else common * self._sequences.view.length()

    @cached_property
    def _stretch_length(self) -> int:
        return max(_LEAST_STRETCH, -(-self._sequences.view.length() // _MAX_STRETCHES))

    @cached_property
    def _items_before(self) -> Array:
        """For each stretch, and then for the end."""
        step = self._stretch_length
        before = np.empty(-(-self._sequences.view.length() // step) + 1, INT64)
        done = total = 0
        for lengths in self._sequences.all_lengths():
            offsets = total + offsets_of(lengths)
            own = offsets[-done % step : -1 : step]
            first = -(-done // step)
            before[first : first + len(own)] = own
            done, total = done + len(lengths), int(offsets[-1])
        before[-1] = total
        return before

    def digest(self) -> str:
        return str(self.num_items) if self._sequences.common_length is not None else digest_of(self._items_before)

    def find(self, items: Array) -> tuple[Array, Array, Array]:
        """The sequence that has each item, the item's place in it, and its length."""
        if (common := self._sequences.common_length) is not None:
            return items // common, items % common, np.full(len(items), common)
        stretches, repeats = np.unique(self._items_before.searchsorted(items, "right") - 1, return_inverse=True)
        own = self._offsets_in(stretches.tolist())
        offsets = np.concatenate(own)
        found = offsets.searchsorted(items, "right") - 1
        firsts = stretches * self._stretch_length - offsets_of(list(map(len, own)))[:-1]
        return found + firsts[repeats], items - offsets[found], offsets[found + 1] - offsets[found]

    def _offsets_in(self, stretches: list[int]) -> list[Array]:
        """Where each sequence of some stretches begins, and where the last one ends."""
        known = {number: offsets for number in stretches if (offsets := self._offsets.get(number)) is not None}
        if unknown := [number for number in stretches if number not in known]:
            starts = np.array(unknown) * self._stretch_length
            stops = np.minimum(starts + self._stretch_length, self._sequences.view.length())
            by_stretch = np.split(self._sequences.lengths(ranges_joined(starts, stops)), np.cumsum(stops - starts)[:-1])
            for number, lengths in zip(unknown, by_stretch, strict=True):
                offsets = self._items_before[number] + offsets_of(lengths)
                known[number] = self._offsets.put(number, offsets, offsets.nbytes)
        return [known[number] for number in stretches]


class _PackedRows(NamedTuple):
    """Rows of `width` places, each of which holds a stretch of `values` and then padding."""

    values: list[Array]  # For each field.
    cuts: Array  # Where each sequence begins among the values, and where the last one ends. No two are equal.
    begins: Array  # Where each row's stretch begins.
    filled: Array  # Its length, which is never 0.
    width: int

    def take(self, rows: "Array | slice") -> "_PackedRows":
        return self._replace(begins=self.begins[rows], filled=self.filled[rows])

    def items(self, field: int, fill: Array) -> Array:
        values, begins, filled, width = self.values[field], self.begins, self.filled, self.width
        shape = (len(begins), width, *values.shape[1:])
        is_full = bool(filled.min() == width)
        if is_full and len(values) == len(begins) * width and (np.diff(begins) == width).all():
            return values.reshape(shape)
        last = len(values) - width  # The last place at which a whole row can begin.
        if last < 0:
            rows = np.empty(shape, values.dtype)
        else:
            stretches = as_strided(values, (last + 1, *shape[1:]), (values.strides[0], *values.strides))
            rows = stretches[np.minimum(begins, last)]
        for row in np.flatnonzero(begins > last).tolist():
            rows[row, : filled[row]] = values[begins[row] : begins[row] + filled[row]]
        if not is_full:
            short = np.flatnonzero(filled < width)
            padding = ranges_joined(short * width + filled[short], (short + 1) * width)
            rows = np.ascontiguousarray(rows)
            rows.reshape(-1, *shape[2:])[padding] = fill
        return rows

    def pieces(self) -> tuple[Array, Array]:
        """The segment id and the size of each row's sequences or parts of them, and then of its padding, if only 0."""
        firsts = self.cuts.searchsorted(self.begins, "right") - 1
        ends = self.cuts.searchsorted(self.begins + self.filled, "left")
        numbers = ranges_joined(firsts, ends + 1)
        rows = np.arange(len(firsts)).repeat(ends + 1 - firsts)
        places = np.maximum(np.minimum(self.cuts[numbers] - self.begins[rows], self.filled[rows]), 0)
        sizes = np.diff(np.append(rows * self.width + places, len(firsts) * self.width))
        return (numbers - firsts[rows] + 1) * (numbers < ends[rows]), sizes


def ramps(firsts: Array, steps: Array, sizes: Array) -> Array:
    """Ramps of int32 end to end, each of which starts at its first value and rises by its step."""
    if compiled is not None:
        return np.asarray(compiled.ramps(firsts, steps, sizes))
    offsets = offsets_of(sizes)
    rises = np.arange(offsets[-1], dtype=np.int32) * steps.astype(np.int32).repeat(sizes)
    return np.asarray(rises + (firsts - steps * offsets[:-1]).astype(np.int32).repeat(sizes))


class PackTable(ComputedTable):
    """The base of the two tables, which makes the items, segment ids and positions of the rows that they load."""

    _hashed_name: ClassVar[str]  # Part of the fingerprint, which saved states hold.

    def __init__(self, sequences: Sequences, row_length: int, fill: Any, *settings: str) -> None:
        self.keys = sequences.keys
        for key in set(self.keys).intersection(_ADDED_KEYS):
            raise ValueError(f"pack() adds a field named {key!r} itself, so rename() the one of that name first")
        self._sequences = sequences
        self._row_length = row_length
        self._fills = sequences.fills(fill)
        fills = " ".join(own.tobytes().hex() for own in self._fills)
        super().__init__("pack", [sequences.view], self._hashed_name, row_length, fills, *settings)
        pairs = zip(self.keys, sequences.specs, strict=True)
        spec = {key: TensorSpec((row_length, *(item.shape or ())), item.dtype) for key, item in pairs}
        spec |= dict.fromkeys(_ADDED_KEYS, TensorSpec((row_length,), _INT32))
        self.outline = Schema(spec)
        self._column_keys = sorted(spec)
        self.element_bytes = sum(fixed_bytes(column) or 0 for column in self.outline.columns)
        self.stated_length = None

    @abstractmethod
    def _load(self, starts: Array, stops: Array, in_a_pass: bool) -> _PackedRows:
        """The rows of some ranges."""

    @abstractmethod
    def _load_in_order(self, start: int, stop: int, threads: int, step: int) -> Generator[_PackedRows, None, None]:
        """The rows of one range, about `step` at a time."""

    def read(self, starts: Array, stops: Array, columns: Sequence[int], in_a_pass: bool = False) -> Chunk:
        return self._chunk(self._load(starts, stops, in_a_pass), columns)

    def streams(self, order: Order) -> bool:
        # A shuffle's window then holds only the items, and the other two fields are made batch by batch.
        return isinstance(order, Counted) or order.mixing is not None

    def stream(self, extent: OrderExtent, columns: Sequence[int], threads: int, batch_size: int) -> Chunks:
        step = chunk_length(self.block_length, batch_size)
        if isinstance(extent.order, Counted):
            loads = self._load_in_order(extent.start, extent.stop, threads, step)
        else:
            loads = run_ahead(self._tasks(extent, step), min(threads, 2), lambda task: GATHER_BYTES)
        done = 0
        with closing(loads):
            for rows in loads:
                count = len(rows.begins)
                for start, stop in pairwise([0, *range(-done % step or step, count, step), count]):
                    yield self._chunk(rows.take(slice(start, stop)), columns)
                done += count

    def _tasks(self, extent: OrderExtent, step: int) -> Iterator[Callable[[], _PackedRows]]:
        for group in extent.order.plan(extent.start, extent.stop):
            if isinstance(group, SpanGroup):
                yield partial(self._load_spans, group)
            else:
                for positions in np.split(group, range(step, len(group), step)):
                    yield partial(self._load, positions, positions + 1, in_a_pass=True)

    def _load_spans(self, spans: SpanGroup) -> _PackedRows:
        starts, stops = np.array(spans.stretches, INT64).T
        rows = self._load(starts, stops, in_a_pass=True)
        return rows if spans.picks is None else rows.take(spans.picks)

    def _rows(self, values: list[Array], offsets: Array, begins: Array, filled: Array) -> _PackedRows:
        """`offsets` are those of the sequences among the values, of which some may be empty."""
        cuts = offsets[np.append(True, offsets[1:] > offsets[:-1])]
        return _PackedRows(values, cuts, begins, filled, self._row_length)

    def _chunk(self, rows: _PackedRows, columns: Sequence[int]) -> Chunk:
        keys = [self._column_keys[number] for number in columns]
        made = {key: rows.items(number, self._fills[number]) for number, key in enumerate(self.keys) if key in keys}
        if len(made) < len(keys):
            ids, sizes = rows.pieces()
            zeros = np.zeros_like(ids)
            for key, firsts, steps in [("segment_ids", ids, zeros), ("positions", zeros, np.minimum(ids, 1))]:
                if key in keys:
                    made[key] = ramps(firsts, steps, sizes).reshape(-1, self._row_length)
        return Chunk(len(rows.begins), [made[key] for key in keys])


class _SequenceRanges(NamedTuple):
    """The sequences that some ranges of rows are made of."""

    firsts: Array
    ends: Array
    skipped: Array  # The items of the first that lie before the range.
    wanted: Array  # The items in the range.
    surplus: Array  # The items of the last that lie after it.
    first_lengths: Array
    last_lengths: Array


class EndToEndTable(PackTable):
    """A pack in which row i has the items from i times its length on, whichever sequences they belong to."""

    _hashed_name = "EndToEndTable"

    def __init__(self, sequences: Sequences, row_length: int, fill: Any) -> None:
        super().__init__(sequences, row_length, fill)
        self._index = _ItemIndex(sequences)
        if len(self.keys) > 1:
            self.stated_length = self.length()  # This refuses fields of unequal lengths.

    def length(self) -> int:
        return -(-self._index.num_items // self._row_length)

    @property
    def elements_key(self) -> str:
        # A revision may have replaced the field by another of the same name.
        return f"{super().elements_key} {' '.join(self.keys)} {self._index.digest()}"

    def _items_in(self, rows: Array) -> Array:
        return np.asarray(np.minimum(self._row_length, self._index.num_items - rows * self._row_length))

    def _find(self, starts: Array, stops: Array) -> _SequenceRanges:
        first_items, end_items = starts * self._row_length, np.minimum(stops * self._row_length, self._index.num_items)
        found, places, lengths = (own.reshape(2, -1) for own in self._index.find(np.append(first_items, end_items - 1)))
        return _SequenceRanges(
            found[0], found[1] + 1, places[0], end_items - first_items, lengths[1] - places[1] - 1, *lengths
        )

    def _load(self, starts: Array, stops: Array, in_a_pass: bool) -> _PackedRows:
        found = self._find(starts, stops)
        bounds, skipped = offsets_of(found.ends - found.firsts), found.skipped
        unwanted = int((skipped + found.surplus).sum())
        if unwanted <= found.wanted.sum() + _WORTH_A_READ // self._sequences.item_bytes:
            values, lengths = self._sequences.read(found.firsts, found.ends, in_a_pass)
        else:
            (values, lengths), skipped = self._wanted_items(found, bounds), np.zeros_like(skipped)
        offsets, rows = offsets_of(lengths), ranges_joined(starts, stops)
        shifts = offsets[bounds[:-1]] + skipped - starts * self._row_length
        return self._rows(
            values, offsets, rows * self._row_length + shifts.repeat(stops - starts), self._items_in(rows)
        )

    def _wanted_items(self, found: _SequenceRanges, bounds: Array) -> Items:
        """For sequences that are far longer than the rows, and would otherwise be held whole for each row."""
        positions, heads, tails = ranges_joined(found.firsts, found.ends), bounds[:-1], bounds[1:] - 1
        lengths = np.full(len(positions), -1)
        lengths[heads], lengths[tails] = found.first_lengths, found.last_lengths
        if len(inner := np.flatnonzero(lengths < 0)):
            lengths[inner] = self._sequences.lengths(positions[inner])
        starts, stops = np.zeros_like(lengths), lengths
        starts[heads] = found.skipped
        stops[tails] -= found.surplus
        return self._sequences.pieces(positions, starts, stops)

    def _load_in_order(self, start: int, stop: int, threads: int, step: int) -> Generator[_PackedRows, None, None]:
        first, end, skip, left, *_ = (int(own[0]) for own in self._find(np.array([start]), np.array([stop])))
        held: list[Items] = []  # The first `skip` of their items are in earlier rows.
        count, row = -skip, start
        with closing(self._sequences.chunks(part_of(self._sequences.view.order, first, end), threads)) as chunks:
            for chunk in chunks:
                held.append(self._sequences.items_in(chunk))
                count += len(held[-1].values[0])
                ready = stop - row if count >= left else count // self._row_length // step * step
                if ready <= 0:
                    continue
                values = [np.concatenate(own) for own in zip(*(items.values for items in held), strict=True)]
                offsets = offsets_of(np.concatenate([items.lengths for items in held]))
                rows, used = np.arange(ready), ready * self._row_length
                yield self._rows(values, offsets, skip + rows * self._row_length, self._items_in(row + rows))
                rest = np.maximum(offsets - skip - used, 0)
                lengths = np.diff(rest[max(0, rest.searchsorted(1) - 1) :])
                held = [Items([own[skip + used :] for own in values], lengths)]
                count, left, row, skip = count - used, left - used, row + ready, 0


class WholeTable(PackTable):
    """A pack in which each row is a bin of pieces.

    A piece is a whole sequence, unless that is longer than a row. Then it is the start, or with "split" any of the rows
    that the sequence fills, or what is left after those.
    """

    _hashed_name = "WholeTable"

    def __init__(self, sequences: Sequences, row_length: int, fill: Any, too_long: str) -> None:
        super().__init__(sequences, row_length, fill, *[too_long] * (too_long != "error"))
        long: list[Array] = [np.empty((2, 0), INT64)]
        self._members, self._cuts = fill_bins(self._piece_lengths(too_long, long), row_length)
        self._long, counts = np.concatenate(long, axis=1)
        # The pieces that the long sequences before each have added, and the number of its own first.
        self._added = offsets_of(counts - 1)
        self._first_pieces = self._long + self._added[:-1]
        self.stated_length = len(self._cuts) - 1

    def _piece_lengths(self, too_long: str, long: list[Array]) -> Iterator[Array]:
        """`long` gets the positions of the sequences that are too long, above the numbers of their pieces."""
        done, size = 0, self._row_length
        for lengths in self._sequences.all_lengths():
            rows, pieces = np.flatnonzero(lengths > size), np.minimum(lengths, size)
            if len(rows) and too_long == "error":
                raise ValueError(
                    f"In element {done + rows[0]}, field {self.keys[0]!r} has {lengths[rows[0]]} items, which don't "
                    f"fit whole into {size}. Raise the length, pass too_long='cut' or too_long='split', or leave such "
                    "elements out with snap[mask]"
                )
            counts = np.ones_like(lengths)
            if too_long == "split":
                counts[rows] = -(-lengths[rows] // size)
                pieces = pieces.repeat(counts)
                pieces[counts.cumsum()[rows] - 1] = (lengths[rows] - 1) % size + 1
            long.append(np.stack([done + rows, counts[rows]]))
            done += len(lengths)
            yield pieces

    def length(self) -> int:
        return len(self._cuts) - 1

    @property
    def elements_key(self) -> str:
        return f"{super().elements_key} {' '.join(self.keys)} {digest_of(self._members)} {digest_of(self._cuts)}"

    def _bins(self, items: Items, counts: Array) -> _PackedRows:
        """`counts` has the number of sequences in each."""
        offsets = offsets_of(items.lengths)
        bounds = offsets[offsets_of(counts)]
        return self._rows(items.values, offsets, bounds[:-1], np.diff(bounds))

    def _load(self, starts: Array, stops: Array, in_a_pass: bool) -> _PackedRows:
        members = self._members[ranges_joined(self._cuts[starts], self._cuts[stops])].astype(INT64)
        rows = ranges_joined(starts, stops)
        items = self._read_pieces(members) if len(self._long) else self._sequences.read(members, members + 1, in_a_pass)
        return self._bins(items, self._cuts[rows + 1] - self._cuts[rows])

    def _read_pieces(self, pieces: Array) -> Items:
        begun = self._first_pieces.searchsorted(pieces, "right")  # So many long sequences have begun.
        last = np.maximum(begun - 1, 0)
        positions = np.where(begun, np.maximum(pieces - self._added[begun], self._long[last]), pieces)
        starts = np.where(positions == self._long[last], pieces - self._first_pieces[last], 0) * self._row_length
        stops = np.minimum(starts + self._row_length, self._sequences.lengths(positions))
        return self._sequences.pieces(positions, starts, stops)

    def _load_in_order(self, start: int, stop: int, threads: int, step: int) -> Generator[_PackedRows, None, None]:
        if len(self._long):
            bounds = np.append(np.arange(start, stop, step), stop)[:, None]
            loads = (partial(self._load, *own, in_a_pass=True) for own in pairwise(bounds))
            yield from run_ahead(loads, threads, lambda load: step * self.element_bytes)
            return
        members = Indexed(self._sequences.view.order, self._members[self._cuts[start] : self._cuts[stop]])
        with closing(ChunkCursor(self._sequences.chunks(members, threads))) as cursor:
            for first in range(start, stop, step):
                counts = np.diff(self._cuts[first : min(first + step, stop) + 1])
                yield self._bins(self._sequences.items_in(join(cursor.take(int(counts.sum())))), counts)


def fill_bins(lengths: Iterable[Array], size: int) -> tuple[Array, Array]:
    """The numbers of the sequences, bin after bin, and the cuts between the bins. Empty sequences are in none.

    Sequences are taken in groups of neighbours, so that neighbouring bins read neighbouring bytes. Within a group, a
    bin keeps taking the longest sequence that fits, unless two shorter ones fill it better.

    `lengths` may come in any pieces, and none may be over `size`.
    """
    members: list[Array] = [np.empty(0, np.uint32)]
    counts, done = [np.empty(0, INT64)], 0
    for group in _groups(lengths, _BINS_IN_A_GROUP * size):
        bins = _bins_of(group, size)
        numbers = done + np.fromiter(chain.from_iterable(bins), INT64)
        done += len(group)
        members.append(numbers.astype(np.uint32) if done <= 2**32 else numbers)
        counts.append(np.fromiter(map(len, bins), INT64))
    return np.concatenate(members), offsets_of(np.concatenate(counts))


def _groups(pieces: Iterable[Array], items: int) -> Iterator[Array]:
    """A group has the sequences that begin within one stretch of so many items."""
    held: list[Array] = []
    total = group = 0
    for lengths in pieces:
        offsets = total + offsets_of(lengths)
        groups = offsets[:-1] // items
        *whole, rest = np.split(lengths, np.flatnonzero(np.diff(groups, prepend=group)))
        for part in whole:
            yield np.concatenate([*held, part])
            held = []
        held.append(rest)
        total, group = int(offsets[-1]), int(groups[-1])
    if held:
        yield np.concatenate(held)


def _bins_of(lengths: Array, size: int) -> list[list[int]]:
    """In the order of their first sequences, and each with its own in order."""
    # Of equally long sequences, the earliest comes last and is taken first.
    ascending = np.argsort(-lengths, kind="stable")[: np.count_nonzero(lengths)][::-1]
    numbers, left = ascending.tolist(), lengths[ascending].tolist()
    bins = []
    while left:
        own: list[int] = []
        room = size
        while (place := _next_to_take(left, room, is_first=not own)) >= 0:
            room -= left.pop(place)
            own.append(numbers.pop(place))
        bins.append(sorted(own))
    return sorted(bins)


def _next_to_take(lengths: list[int], room: int, is_first: bool) -> int:
    """A place in the ascending lengths, or -1 if none fits."""
    longest = bisect.bisect_right(lengths, room) - 1
    if longest < 1 or is_first or not 0 < room - lengths[longest] < lengths[0]:
        return longest
    # The longest would leave a gap that nothing fills.
    first = bisect.bisect_right(lengths, room - lengths[0]) - 1
    if first < 1:
        return longest
    second = bisect.bisect_right(lengths, room - lengths[first], hi=first) - 1
    return first if lengths[first] + lengths[second] > lengths[longest] else longest
