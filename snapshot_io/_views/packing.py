"""The tables under a pack: rows of one length, filled with sequences."""

from abc import abstractmethod
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from snapshot_io._formats.table import MAX_SKIPPED_BYTES
from snapshot_io._order.base import GATHER_BYTES, Order, Run, Spans
from snapshot_io._order.bins import fill_bins
from snapshot_io._order.choices import Chosen
from snapshot_io._threads import run_ahead
from snapshot_io._types import nests
from snapshot_io._types.columns import Chunk
from snapshot_io._types.containers import offsets_of, ranges_joined
from snapshot_io._types.dtypes import INT64, Array
from snapshot_io._types.padding import filled_with
from snapshot_io._types.schema import Schema
from snapshot_io._types.specs import TensorSpec, fixed_bytes
from snapshot_io._views.composed import Chunks, ComputedTable, chunk_length, part_of
from snapshot_io._views.item_index import ItemIndex
from snapshot_io._views.packed_rows import PackedRows, ramps
from snapshot_io._views.reads import join
from snapshot_io._views.sequences import Items, Sequences
from snapshot_io._views.taps import Tap

_INT32 = np.dtype(np.int32)
_ADDED_KEYS = ("segment_ids", "positions")


class PackTable(ComputedTable):
    def __init__(self, sequences: Sequences, row_length: int, fill: Any) -> None:
        self.key = nests.path_name(sequences.field.path)
        if self.key in _ADDED_KEYS:
            raise ValueError(f"pack() adds a field named {self.key!r} itself, so it can't pack one of that name")
        self._sequences = sequences
        self._row_length = row_length
        if np.ndim(fill):
            raise ValueError(f"fill must be a single number, not {fill!r}")
        self._fill = filled_with((), fill, np.empty(0, sequences.dtype))
        super().__init__("pack", [sequences.view], type(self).__name__, row_length, self._fill.tobytes().hex())
        spec = {self.key: TensorSpec((row_length, *sequences.item_shape), sequences.dtype)}
        spec |= dict.fromkeys(_ADDED_KEYS, TensorSpec((row_length,), _INT32))
        self.outline = Schema(spec)
        self._keys = sorted(spec)
        self.element_bytes = sum(fixed_bytes(column) or 0 for column in self.outline.columns)
        self.stated_length = None

    @abstractmethod
    def _load(self, starts: Array, stops: Array) -> PackedRows:
        """The rows of some ranges."""

    @abstractmethod
    def _load_in_order(self, start: int, stop: int, threads: int, step: int) -> Generator[PackedRows, None, None]:
        """The rows of one range, about `step` at a time."""

    def read_joined(self, starts: Array, stops: Array, columns: Sequence[int]) -> Chunk:
        return self._chunk(self._load(starts, stops), columns)

    def gather(self, positions: Array, columns: Sequence[int]) -> Chunk:
        return self.read_joined(positions, positions + 1, columns)

    def streams(self, order: Order) -> bool:
        # A shuffle's window then holds only the items, and the other two fields are made batch by batch.
        return super().streams(order) or (self.costs.gathers and order.mixing is not None)

    def stream(self, run: Run, columns: Sequence[int], threads: int, batch_size: int) -> Chunks:
        step = chunk_length(self.block_length, batch_size)
        if super().streams(run.order):
            loads = self._load_in_order(run.start, run.stop, threads, step)
        else:
            loads = run_ahead(self._tasks(run, step), min(threads, 2), lambda task: GATHER_BYTES)
        done = 0
        with closing(loads):
            for rows in loads:
                count = len(rows.begins)
                for start, stop in pairwise([0, *range(-done % step or step, count, step), count]):
                    yield self._chunk(rows.take(slice(start, stop)), columns)
                done += count

    def _tasks(self, run: Run, step: int) -> Iterator[Callable[[], PackedRows]]:
        for group in run.order.plan(run.start, run.stop):
            if isinstance(group, Spans):
                yield partial(self._load_spans, group)
            else:
                for positions in np.split(group, range(step, len(group), step)):
                    yield partial(self._load, positions, positions + 1)

    def _load_spans(self, spans: Spans) -> PackedRows:
        rows = self._load(*np.array(spans.stretches, INT64).T)
        return rows if spans.picks is None else rows.take(spans.picks)

    def _rows(self, values: Array, offsets: Array, begins: Array, filled: Array) -> PackedRows:
        """`offsets` are those of the sequences among the values, of which some may be empty."""
        cuts = offsets[np.append(True, offsets[1:] > offsets[:-1])]
        return PackedRows(values, cuts, begins, filled, self._row_length)

    def _chunk(self, rows: PackedRows, columns: Sequence[int]) -> Chunk:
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


class _Found(NamedTuple):
    """The sequences that some ranges of rows are made of."""

    firsts: Array
    ends: Array
    skipped: Array  # The items of the first that lie before the range.
    wanted: Array  # The items in the range.
    surplus: Array  # The items of the last that lie after it.
    first_lengths: Array
    last_lengths: Array


class EndToEndTable(PackTable):
    """Row i has the items from i times its length on, whichever sequences they belong to."""

    def __init__(self, sequences: Sequences, row_length: int, fill: Any) -> None:
        super().__init__(sequences, row_length, fill)
        self._index = ItemIndex(sequences)

    def length(self) -> int:
        return -(-self._index.num_items // self._row_length)

    def _items_in(self, rows: Array) -> Array:
        return np.asarray(np.minimum(self._row_length, self._index.num_items - rows * self._row_length))

    def _find(self, starts: Array, stops: Array) -> _Found:
        first_items, end_items = starts * self._row_length, np.minimum(stops * self._row_length, self._index.num_items)
        found, places, lengths = (own.reshape(2, -1) for own in self._index.find(np.append(first_items, end_items - 1)))
        return _Found(found[0], found[1] + 1, places[0], end_items - first_items, lengths[1] - places[1] - 1, *lengths)

    def _load(self, starts: Array, stops: Array) -> PackedRows:
        found = self._find(starts, stops)
        bounds, skipped = offsets_of(found.ends - found.firsts), found.skipped
        unwanted = int((skipped + found.surplus).sum())
        if unwanted <= found.wanted.sum() + MAX_SKIPPED_BYTES // self._sequences.item_bytes:
            values, lengths = self._sequences.read(found.firsts, found.ends)
        else:
            (values, lengths), skipped = self._wanted_items(found, bounds), np.zeros_like(skipped)
        offsets, rows = offsets_of(lengths), ranges_joined(starts, stops)
        shifts = offsets[bounds[:-1]] + skipped - starts * self._row_length
        return self._rows(
            values, offsets, rows * self._row_length + shifts.repeat(stops - starts), self._items_in(rows)
        )

    def _wanted_items(self, found: _Found, bounds: Array) -> Items:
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

    def _load_in_order(self, start: int, stop: int, threads: int, step: int) -> Generator[PackedRows, None, None]:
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
    """Each row is a bin of whole sequences."""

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

    def _bins(self, items: Items, counts: Array) -> PackedRows:
        """`counts` has the number of sequences in each."""
        offsets = offsets_of(items.lengths)
        bounds = offsets[offsets_of(counts)]
        return self._rows(items.values, offsets, bounds[:-1], np.diff(bounds))

    def _load(self, starts: Array, stops: Array) -> PackedRows:
        members = self._members[ranges_joined(self._cuts[starts], self._cuts[stops])].astype(INT64)
        rows = ranges_joined(starts, stops)
        return self._bins(self._sequences.gather(members), self._cuts[rows + 1] - self._cuts[rows])

    def _load_in_order(self, start: int, stop: int, threads: int, step: int) -> Generator[PackedRows, None, None]:
        members = Chosen(self._sequences.view.order, self._members[self._cuts[start] : self._cuts[stop]])
        with closing(Tap(self._sequences.chunks(members, threads))) as tap:
            for first in range(start, stop, step):
                counts = np.diff(self._cuts[first : min(first + step, stop) + 1])
                yield self._bins(self._sequences.items_in(join(tap.take(int(counts.sum())))), counts)
