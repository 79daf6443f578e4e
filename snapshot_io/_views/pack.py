"""The tables under a pack: rows of one length, filled with the sequences of one field. Their layout may never change.

`Sequences` reads the field. `EndToEndTable` cuts its items into rows wherever a row is full, and `WholeTable` keeps
each sequence in one row, by the bin packing of `fill_bins`.
"""

import bisect
import math
from abc import abstractmethod
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from functools import partial
from itertools import chain, pairwise
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from snapshot_io._base.caches import Cache, cached_property
from snapshot_io._base.errors import SpecError
from snapshot_io._base.limits import KIB, MIB
from snapshot_io._base.threads import run_ahead
from snapshot_io._columns import nests
from snapshot_io._columns.columns import Chunk, TensorSpec, as_varlen, fixed_bytes
from snapshot_io._columns.containers import equal_groups, filled_with, offsets_of, ranges_joined
from snapshot_io._columns.dtypes import INT64, Array
from snapshot_io._formats.table import join
from snapshot_io._kernels import compiled
from snapshot_io._order.base import GATHER_BYTES, INDEX_BYTES, Order, OrderExtent, SpanGroup
from snapshot_io._order.selection import Indexed, digest_of
from snapshot_io._read.fetching import ChunkCursor
from snapshot_io._schema.kinds.tensor import TensorType
from snapshot_io._schema.schema import Schema
from snapshot_io._views.composed import (
    Chunks,
    ComputedTable,
    chunk_length,
    chunks_of,
    count_items,
    part_of,
    read_in_order,
)
from snapshot_io._views.view import OneField

# The last bin of a group may be nearly empty, and this makes that a small loss.
_BINS_IN_A_GROUP = 256
_MOST_AT_ONCE = 1 << 16
_BYTES_AT_ONCE = 8 * MIB
_LEAST_STRETCH = 256
_MAX_STRETCHES = 1 << 20
# A piece of a sequence is read by itself where that spares this much.
_WORTH_A_READ = 128 * KIB
_INT32 = np.dtype(np.int32)
_ADDED_KEYS = ("segment_ids", "positions")


class Items(NamedTuple):
    """The items and the lengths of some sequences."""

    values: Array  # Their items, end to end along the first axis.
    lengths: Array


class Sequences:
    """A reader of the field that is packed. A sequence that is None or absent counts as empty."""

    def __init__(self, field: OneField) -> None:
        spec = field.inner.spec
        is_sequence = isinstance(field.inner, TensorType) and spec.shape and all(spec.shape[1:])
        if not is_sequence or spec.dtype.kind not in "biufcV" or spec.dtype.names:
            raise SpecError(
                f"pack() needs a field of number arrays in which only the first axis varies, such as token ids, but "
                f"{nests.field_name(field.path)} is {spec}"
            )
        self.field = field
        self.view = field.view
        self.dtype = spec.dtype
        self.item_shape: tuple[int, ...] = spec.shape[1:]
        self.item_bytes: int = spec.dtype.itemsize * math.prod(self.item_shape)
        self._has_gaps = len(self.view.projection.columns) > 1
        self.common_length: int | None = None if self._has_gaps else spec.shape[0]

    def items_in(self, chunk: Chunk) -> Items:
        batch, rows = self.field.values_in(chunk)
        arrays, lengths = as_varlen(batch), np.zeros(chunk.size, np.int64)
        lengths[rows] = arrays.shapes[:, 0]
        return Items(arrays.values.reshape(int(lengths.sum()), *self.item_shape), lengths)

    def read(self, starts: Array, stops: Array, in_a_pass: bool) -> Items:
        view = self.view
        return self.items_in(read_in_order(view.table, view.order, starts, stops, view.projection.columns, in_a_pass))

    def gather(self, positions: Array, in_a_pass: bool = False) -> Items:
        return self.read(positions, positions + 1, in_a_pass)

    def pieces(self, positions: Array, lengths: Array, starts: Array, stops: Array) -> Array:
        """The items [start, stop) of some sequences of these lengths, end to end. They may repeat.

        However long the sequences are, only a few are in memory at once, and none is read twice.
        """
        offsets = offsets_of(stops - starts)
        values = np.empty((offsets[-1], *self.item_shape), self.dtype)
        distinct, firsts, numbers = np.unique(positions, return_index=True, return_inverse=True)
        sizes = lengths[firsts] * self.item_bytes
        unwanted = sizes - np.bincount(numbers, stops - starts) * self.item_bytes
        is_read = (unwanted > np.bincount(numbers) * _WORTH_A_READ)[numbers]
        apart = np.flatnonzero(is_read).tolist()
        tasks = (partial(self._piece, int(positions[n]), int(starts[n]), int(stops[n])) for n in apart)
        with closing(run_ahead(tasks, self.view.table.costs.parallel_reads)) as found:
            for number, piece in zip(apart, found, strict=True):
                if piece is None:
                    is_read[number] = False
                else:
                    values[offsets[number] : offsets[number + 1]] = piece.reshape(-1, *self.item_shape)
        left = np.flatnonzero(~is_read)
        group_of = (sizes.cumsum() - sizes) // _BYTES_AT_ONCE
        for _, chosen in equal_groups(group_of[numbers[left]]):
            own = left[chosen]
            wanted, rows = np.unique(numbers[own], return_inverse=True)
            whole = self.gather(distinct[wanted])
            begins = offsets_of(whole.lengths)[rows]
            picks = ranges_joined(begins + starts[own], begins + stops[own])
            values[ranges_joined(offsets[own], offsets[own + 1])] = whole.values[picks]
        return values

    def _piece(self, position: int, start: int, stop: int) -> "Array | None":
        view, width = self.view, math.prod(self.item_shape)
        stored = view.order.locate_one(position)
        return view.table.read_items(stored, view.projection.columns[-1], start * width, stop * width)

    def lengths(self, positions: Array) -> Array:
        # It may take reading the sequences.
        parts = np.split(positions, range(self._at_once, len(positions), self._at_once))
        return np.concatenate([self._lengths(part) for part in parts])

    def _lengths(self, positions: Array) -> Array:
        if self._has_gaps:
            return self.gather(positions).lengths
        view = self.view
        counts = count_items(view.table, view.order.locate(positions), view.projection.columns[0])
        return counts // math.prod(self.item_shape)

    def chunks(self, order: Order, threads: int) -> Chunks:
        """`order` is one of the view's table."""
        return chunks_of(self.view.table, order, self.view.projection.columns, threads)

    def all_lengths(self) -> Iterator[Array]:
        length, step = self.view.order.length, self._at_once
        parts = (np.arange(start, min(start + step, length)) for start in range(0, length, step))
        threads = 1 if self._has_gaps else self.view.table.costs.parallel_reads
        return run_ahead((partial(self._lengths, part) for part in parts), threads)

    @property
    def _at_once(self) -> int:
        return max(1, min(_MOST_AT_ONCE, int(GATHER_BYTES / (self.view.order.element_bytes + INDEX_BYTES))))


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

    values: Array
    cuts: Array  # Where each sequence begins among the values, and where the last one ends. No two are equal.
    begins: Array  # Where each row's stretch begins.
    filled: Array  # Its length, which is never 0.
    width: int

    def take(self, rows: "Array | slice") -> "_PackedRows":
        return self._replace(begins=self.begins[rows], filled=self.filled[rows])

    def items(self, fill: Array) -> Array:
        values, _, begins, filled, width = self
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

    def __init__(self, sequences: Sequences, row_length: int, fill: Any) -> None:
        self.key = nests.path_name(sequences.field.path)
        if self.key in _ADDED_KEYS:
            raise ValueError(f"pack() adds a field named {self.key!r} itself, so it can't pack one of that name")
        self._sequences = sequences
        self._row_length = row_length
        if np.ndim(fill):
            raise ValueError(f"fill must be a single number, not {fill!r}")
        self._fill = filled_with((), fill, np.empty(0, sequences.dtype))
        super().__init__("pack", [sequences.view], self._hashed_name, row_length, self._fill.tobytes().hex())
        spec = {self.key: TensorSpec((row_length, *sequences.item_shape), sequences.dtype)}
        spec |= dict.fromkeys(_ADDED_KEYS, TensorSpec((row_length,), _INT32))
        self.outline = Schema(spec)
        self._keys = sorted(spec)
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
        return super().streams(order) or order.mixing is not None

    def stream(self, extent: OrderExtent, columns: Sequence[int], threads: int, batch_size: int) -> Chunks:
        step = chunk_length(self.block_length, batch_size)
        if super().streams(extent.order):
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

    def _rows(self, values: Array, offsets: Array, begins: Array, filled: Array) -> _PackedRows:
        """`offsets` are those of the sequences among the values, of which some may be empty."""
        cuts = offsets[np.append(True, offsets[1:] > offsets[:-1])]
        return _PackedRows(values, cuts, begins, filled, self._row_length)

    def _chunk(self, rows: _PackedRows, columns: Sequence[int]) -> Chunk:
        keys, made = [self._keys[number] for number in columns], {}
        if self.key in keys:
            made[self.key] = rows.items(self._fill)
        if set(keys) - {self.key}:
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

    def length(self) -> int:
        return -(-self._index.num_items // self._row_length)

    @property
    def elements_key(self) -> str:
        # A revision may have replaced the field by another of the same name.
        return f"{super().elements_key} {self.key} {self._index.digest()}"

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
        starts, stops = np.zeros_like(lengths), lengths.copy()
        starts[heads] = found.skipped
        stops[tails] -= found.surplus
        return Items(self._sequences.pieces(positions, lengths, starts, stops), stops - starts)

    def _load_in_order(self, start: int, stop: int, threads: int, step: int) -> Generator[_PackedRows, None, None]:
        first, end, skip, left, *_ = (int(own[0]) for own in self._find(np.array([start]), np.array([stop])))
        held: list[Items] = []  # The first `skip` of their items are in earlier rows.
        count, row = -skip, start
        with closing(self._sequences.chunks(part_of(self._sequences.view.order, first, end), threads)) as chunks:
            for chunk in chunks:
                held.append(self._sequences.items_in(chunk))
                count += len(held[-1].values)
                ready = stop - row if count >= left else count // self._row_length // step * step
                if ready <= 0:
                    continue
                values = np.concatenate([items.values for items in held])
                offsets = offsets_of(np.concatenate([items.lengths for items in held]))
                rows, used = np.arange(ready), ready * self._row_length
                yield self._rows(values, offsets, skip + rows * self._row_length, self._items_in(row + rows))
                rest = np.maximum(offsets - skip - used, 0)
                held = [Items(values[skip + used :], np.diff(rest[max(0, rest.searchsorted(1) - 1) :]))]
                count, left, row, skip = count - used, left - used, row + ready, 0


class WholeTable(PackTable):
    """A pack in which each row is a bin of whole sequences."""

    _hashed_name = "WholeTable"

    def __init__(self, sequences: Sequences, row_length: int, fill: Any) -> None:
        super().__init__(sequences, row_length, fill)
        self._members, self._cuts = fill_bins(self._checked_lengths(), row_length)
        self.stated_length = len(self._cuts) - 1

    def _checked_lengths(self) -> Iterator[Array]:
        done = 0
        for lengths in self._sequences.all_lengths():
            if len(too_long := np.flatnonzero(lengths > self._row_length)):
                raise ValueError(
                    f"In element {done + too_long[0]}, field {self.key!r} has {lengths[too_long[0]]} items, which "
                    f"don't fit whole into {self._row_length}. Raise the length, leave such elements out with "
                    "snap[mask], or let them be split with whole=False"
                )
            done += len(lengths)
            yield lengths

    def length(self) -> int:
        return len(self._cuts) - 1

    @property
    def elements_key(self) -> str:
        return f"{super().elements_key} {self.key} {digest_of(self._members)} {digest_of(self._cuts)}"

    def _bins(self, items: Items, counts: Array) -> _PackedRows:
        """`counts` has the number of sequences in each."""
        offsets = offsets_of(items.lengths)
        bounds = offsets[offsets_of(counts)]
        return self._rows(items.values, offsets, bounds[:-1], np.diff(bounds))

    def _load(self, starts: Array, stops: Array, in_a_pass: bool) -> _PackedRows:
        members = self._members[ranges_joined(self._cuts[starts], self._cuts[stops])].astype(INT64)
        rows = ranges_joined(starts, stops)
        return self._bins(self._sequences.gather(members, in_a_pass), self._cuts[rows + 1] - self._cuts[rows])

    def _load_in_order(self, start: int, stop: int, threads: int, step: int) -> Generator[_PackedRows, None, None]:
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
