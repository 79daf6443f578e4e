"""The tables under a pack: rows of one length, filled with sequences."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from functools import partial
from typing import Any

import numpy as np

from snapshot_io._order.base import Run
from snapshot_io._order.bins import fill_bins
from snapshot_io._order.choices import Chosen
from snapshot_io._types import nests
from snapshot_io._types.columns import Chunk
from snapshot_io._types.containers import offsets_of, ranges_joined
from snapshot_io._types.dtypes import INT64, Array
from snapshot_io._types.padding import filled_with
from snapshot_io._types.schema import Schema
from snapshot_io._types.specs import TensorSpec, fixed_bytes
from snapshot_io._views.composed import Chunks, ComputedTable, part_of
from snapshot_io._views.item_index import ItemIndex
from snapshot_io._views.packed_rows import PackedRows
from snapshot_io._views.reads import join
from snapshot_io._views.sequences import Items, Sequences
from snapshot_io._views.taps import Tap

_INT32 = np.dtype(np.int32)
_ADDED_KEYS = ("segment_ids", "positions")


class PackTable(ComputedTable):
    def __init__(self, sequences: Sequences, row_length: int, fill: Any) -> None:
        self._key = nests.path_name(sequences.field.path)
        if self._key in _ADDED_KEYS:
            raise ValueError(f"pack() adds a field named {self._key!r} itself, so it can't pack one of that name")
        self._sequences = sequences
        self._row_length = row_length
        if np.ndim(fill):
            raise ValueError(f"fill must be a single number, not {fill!r}")
        self._fill = filled_with((), fill, np.empty(0, sequences.dtype))
        super().__init__("pack", [sequences.view], type(self).__name__, row_length, self._fill.tobytes().hex())
        spec = {self._key: TensorSpec((row_length, *sequences.item_shape), sequences.dtype)}
        spec |= dict.fromkeys(_ADDED_KEYS, TensorSpec((row_length,), _INT32))
        self.outline = Schema(spec)
        self._keys = sorted(spec)
        self.element_bytes = sum(fixed_bytes(column) or 0 for column in self.outline.columns)
        self.stated_length = None
        # Only one of the three fields has to be read.
        self.costs = self.costs._replace(task_bytes=2 * self.costs.task_bytes)

    def gather(self, positions: Array, columns: Sequence[int]) -> Chunk:
        return self.read_joined(positions, positions + 1, columns)

    def _rows(self, values: Array, starts: Array, filled: Array, columns: Sequence[int]) -> Chunk:
        rows = PackedRows(values, starts, filled, self._row_length)
        makers: dict[str, Callable[[], Array]] = {
            self._key: partial(rows.items, self._fill),
            "segment_ids": rows.segment_ids,
            "positions": rows.positions,
        }
        return Chunk(len(filled), [makers[self._keys[number]]() for number in columns])


class EndToEndTable(PackTable):
    """Row i has the items from i times its length on, whichever sequences they belong to."""

    def __init__(self, sequences: Sequences, row_length: int, fill: Any) -> None:
        super().__init__(sequences, row_length, fill)
        self._index = ItemIndex(sequences)

    def length(self) -> int:
        return -(-self._index.num_items // self._row_length)

    def _items_in(self, rows: Array) -> Array:
        return np.asarray(np.minimum(self._row_length, self._index.num_items - rows * self._row_length))

    def _find(self, starts: Array, stops: Array) -> tuple[Array, Array, Array, Array]:
        """For ranges of rows: the ranges of their sequences, the items to skip in the first, and the items wanted."""
        first_items, end_items = starts * self._row_length, np.minimum(stops * self._row_length, self._index.num_items)
        found, skipped = self._index.find(np.concatenate([first_items, end_items - 1]))
        count = len(starts)
        return found[:count], found[count:] + 1, skipped[:count], end_items - first_items

    def read_joined(self, starts: Array, stops: Array, columns: Sequence[int]) -> Chunk:
        firsts, ends, skipped, wanted = self._find(starts, stops)
        values, lengths = self._sequences.read(firsts, ends)
        offsets = offsets_of(lengths)
        begins = offsets[offsets_of(ends - firsts)[:-1]] + skipped
        kept = np.concatenate([values[a:b] for a, b in zip(begins.tolist(), (begins + wanted).tolist(), strict=True)])
        range_of_each = np.arange(len(starts)).repeat(ends - firsts)
        sequence_starts = np.maximum(offsets[:-1] - begins[range_of_each], 0) + offsets_of(wanted)[range_of_each]
        return self._rows(kept, sequence_starts, self._items_in(ranges_joined(starts, stops)), columns)

    def stream(self, run: Run, columns: Sequence[int], threads: int, batch_size: int) -> Chunks:
        first, end, skip, left = (int(own[0]) for own in self._find(np.array([run.start]), np.array([run.stop])))
        held: list[Array] = []  # Items that don't fill a row yet.
        held_starts: list[Array] = []
        count, row = 0, run.start
        with closing(self._sequences.chunks(part_of(self._sequences.view.order, first, end), threads)) as chunks:
            for chunk in chunks:
                values, lengths = self._sequences.items_in(chunk)
                held.append(values[skip : skip + left - count])
                held_starts.append(np.maximum(offsets_of(lengths)[:-1] - skip, 0) + count)
                count, skip = count + len(held[-1]), 0
                ready = count if count == left else count // self._row_length * self._row_length
                if not ready:
                    continue
                values, starts = np.concatenate(held), np.concatenate(held_starts)
                rows = np.arange(row, row - (-ready // self._row_length))
                held, held_starts = [values[ready:].copy()], [starts[starts >= ready] - ready]
                count, left, row = count - ready, left - ready, row + len(rows)
                yield self._rows(values[:ready], starts[starts < ready], self._items_in(rows), columns)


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
                    f"In element {done + too_long[0]}, field {self._key!r} has {lengths[too_long[0]]} items, which "
                    f"don't fit whole into {self._row_length}. Raise the length, leave such elements out with "
                    "snap[mask], or let them be split with whole=False"
                )
            done += len(lengths)
            yield lengths

    def length(self) -> int:
        return len(self._cuts) - 1

    def _bins(self, items: Items, counts: Array, columns: Sequence[int]) -> Chunk:
        """`counts` has the number of sequences in each."""
        offsets = offsets_of(items.lengths)
        return self._rows(items.values, offsets[:-1], np.diff(offsets[offsets_of(counts)]), columns)

    def read_joined(self, starts: Array, stops: Array, columns: Sequence[int]) -> Chunk:
        members = self._members[ranges_joined(self._cuts[starts], self._cuts[stops])].astype(INT64)
        rows = ranges_joined(starts, stops)
        return self._bins(self._sequences.gather(members), self._cuts[rows + 1] - self._cuts[rows], columns)

    def stream(self, run: Run, columns: Sequence[int], threads: int, batch_size: int) -> Chunks:
        members = Chosen(self._sequences.view.order, self._members[self._cuts[run.start] : self._cuts[run.stop]])
        with closing(Tap(self._sequences.chunks(members, threads))) as tap:
            for first in range(run.start, run.stop, self.block_length):
                counts = np.diff(self._cuts[first : min(first + self.block_length, run.stop) + 1])
                yield self._bins(self._sequences.items_in(join(tap.take(int(counts.sum())))), counts, columns)
