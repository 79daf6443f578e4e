"""The planner, which divides wanted elements into tasks of about equal size in bytes, however uneven they are."""

from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from itertools import pairwise, tee
from typing import NamedTuple

import numpy as np

from snapshot_io._base.limits import MIB
from snapshot_io._base.profiling import timed
from snapshot_io._base.threads import run_ahead
from snapshot_io._columns import dtypes
from snapshot_io._columns.columns import Chunk, fixed_bytes, join_chunks
from snapshot_io._columns.dtypes import INT64, Array
from snapshot_io._formats.table import MAX_SKIPPED_BYTES, Blocks, Pickable, Table
from snapshot_io._order.base import INDEX_BYTES, group_by_piece, overlaps

# Every handover to a thread costs, so a task on a local disk makes several reads.
_MAX_LONG_READS = 4
_MAX_SHORT_READS = 16
# Finding a column costs about as much as decoding this share of its block.
_LEAST_SHARE = 1 / 32
# From this many scattered elements of a file on, one request for all its blocks' headers beats one for each.
_MANY_ELEMENTS = 4
# But not unless they touch this share of its blocks, since the headers hold the tables of all their pages.
_MANY_BLOCKS = 1 / 16
# What the kernel holds for each element that it gathers.
_SCATTERED_READ_BYTES = 96

join = timed("decode")(join_chunks)
take = timed("decode")(Chunk.take)


class ReadTask(NamedTuple):
    """A task that reads chunks, and about how many bytes its result holds."""

    read: Callable[[], list[Chunk]]
    size: float


class WindowTask(NamedTuple):
    """A task that reads part of a window, which is picked from as it is."""

    read: Callable[[], Pickable]
    size: float


class _Stretch(NamedTuple):
    """A range of positions in storage, and about how many bytes it holds."""

    start: int
    stop: int
    size: float


_Piece = tuple[int, int, int]  # A file, and a range of its elements.


@dataclass(frozen=True)
class _BlocksTask:
    """A task that finds the blocks of a file, of which `wanted` elements are to be read, from so many `places`."""

    table: Table
    file: int
    wanted: int
    places: int

    def __call__(self) -> Blocks:
        placement = self.table.placement()
        blocks_per_element = placement.element_bytes / MIB
        touched = max(self.places, self.wanted * blocks_per_element)
        in_file = int(placement.file_starts[self.file + 1] - placement.file_starts[self.file]) * blocks_per_element
        return self.table.blocks_in(self.file, self.wanted >= _MANY_ELEMENTS and touched >= _MANY_BLOCKS * in_file)


def _grouped_by_size(sizes: Array, size: int) -> Iterator[tuple[int, int, float]]:
    """Groups of consecutive items of about `size` in all: the first, the one after the last, and their own size."""
    firsts = np.flatnonzero(np.diff((sizes.cumsum() - sizes) // size, prepend=-1))
    return zip(
        firsts.tolist(), [*firsts[1:].tolist(), len(sizes)], np.add.reduceat(sizes, firsts).tolist(), strict=True
    )


def _ending_with(batches: range, reads: Iterable[_Stretch], max_bytes: int) -> Iterator[_Stretch]:
    """The same elements, with each read's last, incomplete batch moved to the next. That spares a copy to join it."""
    rest = None
    for read in reads:
        cut = max(read.start, read.stop - (read.stop - batches.start) % batches.step)
        size_after = read.size * (read.stop - cut) / (read.stop - read.start)
        if rest is not None:
            read = _Stretch(rest.start, read.stop, rest.size + read.size)
        if read.size >= max_bytes or cut == read.stop:
            yield read
            rest = None
        elif (cut - batches.start) % batches.step or cut == read.start:
            rest = read
        else:
            yield _Stretch(read.start, cut, read.size - size_after)
            rest = _Stretch(cut, read.stop, size_after)
    if rest is not None:
        yield rest


class ReadPlanner:
    """A planner of the reads of some columns. Its positions are those in storage."""

    def __init__(self, table: Table, columns: Sequence[int], threads: int) -> None:
        self._table = table
        self._columns = columns
        self._placement = table.placement()
        self._task_bytes = table.costs.task_bytes
        self._is_remote = table.costs.parallel_reads > 1
        sizes = [fixed_bytes(table.outline.columns[number]) for number in columns]
        self._fixed_bytes = None if None in sizes else sum(size or 0 for size in sizes)
        average = self._placement.element_bytes
        is_narrow = table.costs.reads_parts_of_blocks and self._fixed_bytes is not None
        self._floor_bytes = average * _LEAST_SHARE if is_narrow else average
        self._average_bytes = max(self._fixed_bytes or 0, self._floor_bytes) + INDEX_BYTES
        # More threads would only take turns at the GIL.
        mostly_python = table.costs.decodes_in_python or 8 * self._average_bytes < average
        self.threads = 1 if mostly_python and not self._is_remote else threads

    def _blocks_in(self, wanted: Iterable[tuple[int, int, int]]) -> Generator[Blocks, None, None]:
        """The blocks of some files, each with its wanted elements and places. Remote ones are fetched together."""
        tasks = (_BlocksTask(self._table, *counts) for counts in wanted)
        threads = self.threads if self._is_remote else 1
        return run_ahead(tasks, threads, lambda task: task.wanted * self._average_bytes)

    def _blocks_at(self, positions: Array) -> Iterator[tuple[Array, Blocks, Array]]:
        """For each file that holds some of the positions: which of them, its blocks, and the block of each."""
        files = self._placement.file_starts
        groups = list(group_by_piece(files, positions))
        with closing(self._blocks_in((file, len(chosen), len(chosen)) for file, chosen in groups)) as found:
            for (file, chosen), blocks in zip(groups, found, strict=True):
                yield chosen, blocks, blocks.starts.searchsorted(positions[chosen] - files[file], "right") - 1

    def _element_bytes(self, blocks: Blocks, numbers: Array) -> Array:
        """What an element of each of some blocks holds in memory, once it is read."""
        if self._fixed_bytes is not None:
            return np.full(len(numbers), self._fixed_bytes + INDEX_BYTES)
        return np.asarray(
            blocks.raw_bytes(numbers) / (blocks.starts[numbers + 1] - blocks.starts[numbers]) + INDEX_BYTES
        )

    def bytes_at(self, positions: Array) -> Array:
        if self._fixed_bytes is not None:
            return np.full(len(positions), self._fixed_bytes + INDEX_BYTES)
        sizes = np.empty(len(positions))
        for chosen, blocks, numbers in self._blocks_at(positions):
            distinct, repeats = np.unique(numbers, return_inverse=True)
            sizes[chosen] = self._element_bytes(blocks, distinct)[repeats]
        return sizes

    def contiguous(
        self, stretches: Sequence[tuple[int, int]], to_join: bool = False, batches: range = range(0)
    ) -> Iterator[ReadTask]:
        """Tasks that read these stretches, one after another. Chunks that are `to_join` later may be small.

        For a single stretch, `batches` has the positions at which batches end. Chunks end there too if that is free.
        """
        if to_join and self._table.costs.gathers and len(stretches) > _MAX_SHORT_READS:
            for own, own_size in self._groups(stretches):
                yield ReadTask(partial(self._table.read_in_pieces, own, self._columns), own_size)
            return
        num_reads = sum(stop - start for start, stop in stretches) * self._average_bytes // self._task_bytes
        reads_per_task = 1 if self._is_remote else min(max(1, num_reads // (4 * self.threads)), _MAX_LONG_READS)
        group: list[_Stretch] = []
        size = 0.0
        reads = self._long_reads(stretches)
        if batches.step > 1 and self._table.costs.gathers and len(stretches) == 1:
            reads = _ending_with(batches, reads, _MAX_LONG_READS * self._task_bytes)
        for read in reads:
            if group and size + read.size > reads_per_task * self._task_bytes:
                yield ReadTask(partial(self._read_stretches, group, to_join), size)
                group, size = [], 0.0
            group.append(read)
            size += read.size
            if len(group) == reads_per_task:
                yield ReadTask(partial(self._read_stretches, group, to_join), size)
                group, size = [], 0.0
        if group:
            yield ReadTask(partial(self._read_stretches, group, to_join), size)

    def _groups(self, stretches: Sequence[tuple[int, int]]) -> Iterator[tuple[Sequence[tuple[int, int]], float]]:
        """For many stretches of a table that finds their pages by itself, so that only their sizes matter here."""
        sizes = self._bytes_between(*np.array(stretches).T)
        # Two windows are read at a time. One that is read in a single task needn't be copied together.
        for first, last, size in _grouped_by_size(sizes, int(sizes.sum()) // max(1, self.threads // 2) + 1):
            yield stretches[first:last], size

    def to_pick(self, stretches: Sequence[tuple[int, int]]) -> list[WindowTask] | None:
        """Tasks that read a window with its strings uncut. None if it has none, or if the table can't do that."""
        has_strings = any(dtypes.is_string(self._table.outline.columns[number].dtype) for number in self._columns)
        if not (has_strings and self._table.costs.defers_strings and len(stretches) > _MAX_SHORT_READS):
            return None
        return [
            WindowTask(partial(self._table.read_to_pick, own, self._columns), size)
            for own, size in self._groups(stretches)
        ]

    def _bytes_between(self, starts: Array, stops: Array) -> Array:
        if self._fixed_bytes is not None:
            return np.asarray((stops - starts) * (self._fixed_bytes + INDEX_BYTES))
        files, sizes, starts = self._placement.file_starts, np.zeros(len(starts)), starts.copy()
        # Each round takes every unfinished stretch to the end of a block.
        while len(unfinished := np.flatnonzero(starts < stops)):
            positions = starts[unfinished]
            for chosen, blocks, numbers in self._blocks_at(positions):
                own, origin = unfinished[chosen], files[files.searchsorted(positions[chosen[0]], "right") - 1]
                ends = np.minimum(stops[own], origin + blocks.starts[numbers + 1])
                sizes[own] += (ends - starts[own]) * self._element_bytes(blocks, numbers)
                starts[own] = ends
        return sizes

    def gathered(self, positions: Array, sizes: Array) -> list[ReadTask]:
        """Tasks that read elements of these sizes in the order given, from a table that gathers."""
        groups = _grouped_by_size(sizes + _SCATTERED_READ_BYTES, self._task_bytes)
        return [ReadTask(partial(self._gather, positions[first:last]), size) for first, last, size in groups]

    def _gather(self, positions: Array) -> list[Chunk]:
        return [self._table.gather(positions, self._columns)]

    def _long_reads(self, stretches: Sequence[tuple[int, int]]) -> Iterator[_Stretch]:
        """Each ends with a block, so that none is decoded twice, and lies in one file, so that requests overlap."""
        files = self._placement.file_starts
        pieces = (piece for start, stop in stretches for piece in overlaps(files, start, stop) if piece[1] < piece[2])
        with closing(self._with_blocks(pieces) if len(stretches) == 1 else self._all_with_blocks(pieces)) as found:
            for (file, start, stop), blocks in found:
                parts = list(overlaps(blocks.starts, start, stop))
                sizes = self._element_bytes(blocks, np.array([block for block, _, _ in parts])).tolist()
                counts = [last - first for _, first, last in parts]
                yield from self._joined_blocks(int(files[file]) + start, list(zip(counts, sizes, strict=True)))

    def _with_blocks(self, pieces: Iterable[_Piece]) -> Generator[tuple[_Piece, Blocks], None, None]:
        """For the pieces of one long stretch, whose files are looked into as it goes."""
        pieces, ahead = tee(pieces)
        with closing(self._blocks_in((file, stop - start, 1) for file, start, stop in ahead)) as found:
            yield from zip(pieces, found, strict=True)

    def _all_with_blocks(self, pieces: Iterable[_Piece]) -> Generator[tuple[_Piece, Blocks], None, None]:
        """For a window's many pieces, of which several may lie in one file."""
        pieces = list(pieces)
        wanted: Counter[int] = Counter()
        for file, start, stop in pieces:
            wanted[file] += stop - start
        places = Counter(file for file, _, _ in pieces)
        found = dict(zip(wanted, self._blocks_in((file, wanted[file], places[file]) for file in wanted), strict=True))
        for piece in pieces:
            yield piece, found[piece[0]]

    def _joined_blocks(self, start: int, blocks: list[tuple[int, float]]) -> Iterator[_Stretch]:
        """`blocks` holds the number of wanted elements and the size of one, for each block from `start` on."""
        floor = 0 if self._fixed_bytes is None else self._floor_bytes
        stop, size, cost = start, 0.0, 0.0
        for count, element_bytes in blocks:
            block_cost = count * max(element_bytes, floor)
            if stop > start and cost + block_cost > self._task_bytes:
                yield _Stretch(start, stop, size)
                start, size, cost = stop, 0.0, 0.0
            stop += count
            size += count * element_bytes
            cost += block_cost
        yield _Stretch(start, stop, size)

    def _read_stretches(self, stretches: list[_Stretch], to_join: bool) -> list[Chunk]:
        read = self._table.read_in_pieces if to_join else self._table.read
        return read([(start, stop) for start, stop, _ in stretches], self._columns)

    def scattered(self, wanted: Array, sizes: "Array | None" = None) -> list[ReadTask]:
        """Tasks that read the elements at ascending positions, which have these sizes or else the average."""
        average = self._placement.element_bytes
        if self._table.costs.gathers:
            return self.gathered(wanted, np.full(len(wanted), average) if sizes is None else sizes)
        blocks_of_wanted = np.empty(len(wanted), INT64)
        in_other_file = np.zeros(len(wanted), bool)
        for chosen, _, numbers in self._blocks_at(wanted):
            blocks_of_wanted[chosen] = numbers
            in_other_file[chosen[0]] = True
        block_steps = np.diff(blocks_of_wanted)
        apart = block_steps > 0
        if self._is_remote:
            # One request serves neighbouring blocks of a file, up to a task's worth.
            in_other_task = np.diff(wanted * average // self._task_bytes) > 0
            apart &= (block_steps > 1) | in_other_task
        apart |= in_other_file[1:]
        if self._table.costs.reads_parts_of_blocks:
            apart |= (np.diff(wanted) - 1) * average > MAX_SKIPPED_BYTES
        cuts = np.concatenate([[0], np.flatnonzero(apart) + 1, [len(wanted)]])
        read_sizes = np.diff(cuts) * average if sizes is None else np.add.reduceat(sizes, cuts[:-1])
        # Where a read is a round trip, each gets a task of its own.
        cost_of_a_read = self._task_bytes / (1 if self._is_remote else _MAX_SHORT_READS)
        decoded = (wanted[cuts[1:] - 1] - wanted[cuts[:-1]] + 1) * average
        costs = np.maximum(decoded, read_sizes) + cost_of_a_read
        tasks: list[ReadTask] = []
        group: list[Array] = []
        size = cost = 0.0
        for (first, last), read_size, read_cost in zip(
            pairwise(cuts.tolist()), read_sizes.tolist(), costs.tolist(), strict=True
        ):
            group.append(wanted[first:last])
            size += read_size
            cost += read_cost
            if cost >= self._task_bytes or last == len(wanted):
                tasks.append(ReadTask(partial(self._read_rows, group), size))
                group, size, cost = [], 0.0, 0.0
        return tasks

    def _read_rows(self, reads: list[Array]) -> list[Chunk]:
        return [self._table.read_around(reads, self._columns)]
