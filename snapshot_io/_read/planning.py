"""The planner, which divides wanted elements into tasks of about equal size in bytes, however uneven they are."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from snapshot_io._base.limits import KIB, MIB
from snapshot_io._base.threads import thread_count
from snapshot_io._columns import dtypes
from snapshot_io._columns.columns import fixed_bytes
from snapshot_io._columns.dtypes import Array
from snapshot_io._formats.table import Blocks, Range, Table
from snapshot_io._order.base import INDEX_BYTES, group_by_piece, overlaps

# Every handover to a thread costs, so a task makes several short reads.
_MAX_TASK_BYTES = 4 * MIB
# More stretches than this are read together, whatever blocks they lie in.
_FEW_STRETCHES = 16
# A long stretch looks into this many files at once, or into those that its next so many reads lie in.
_FILES_AT_ONCE = 64
_READS_AT_ONCE = 32
_BLOCKS_AT_ONCE = 1024
# Finding a column costs about as much as decoding this share of its block.
_LEAST_SHARE = 1 / 32
# What a read holds for each scattered element, and what it costs to go to a part of another block.
_SCATTERED_READ_BYTES = 96
_VISIT_BYTES = 16 * KIB


class ReadTask(NamedTuple):
    """A task that reads chunks, and about how many bytes its result holds. `is_uncut` ones are only picked from."""

    read: Callable[[], list[Any]]
    size: float
    is_uncut: bool = False


class _Stretch(NamedTuple):
    """A range of positions in storage, and about how many bytes it holds."""

    start: int
    stop: int
    size: float


def _groups(costs: Array, most: float, may_begin: "Array | None" = None) -> Iterator[slice]:
    """Groups of consecutive items that cost about `most` in all, and begin only where they may."""
    firsts = np.arange(len(costs)) if may_begin is None else np.flatnonzero(may_begin)
    firsts = firsts[np.diff((costs.cumsum() - costs)[firsts] // most, prepend=-1) > 0].tolist()
    return map(slice, firsts, [*firsts[1:], len(costs)])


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

    def __init__(self, table: Table, columns: Sequence[int], threads: int, in_a_pass: bool = True) -> None:
        self._table = table
        self._columns = columns
        self._in_a_pass = in_a_pass
        self._costs = costs = table.costs
        self._placement = table.placement()
        sizes = [fixed_bytes(table.outline.columns[number]) for number in columns]
        self._fixed_bytes = None if None in sizes else sum(size or 0 for size in sizes)
        average = self._placement.element_bytes
        is_narrow = costs.reads_parts_of_blocks and self._fixed_bytes is not None
        self._floor_bytes = average * _LEAST_SHARE if is_narrow else average
        self._average_bytes = max(self._fixed_bytes or 0, self._floor_bytes) + INDEX_BYTES
        # Threads that don't wait would only take turns at the GIL.
        mostly_python = costs.decodes_in_python or 8 * self._average_bytes < average
        self.threads = min(threads, costs.parallel_reads) if mostly_python else threads

    def _blocks_at(self, positions: Array) -> Iterator[tuple[Array, int, Blocks, Array]]:
        """For each file with some of the positions: which of them, its start, its blocks, and the block of each."""
        files = self._placement.file_starts
        groups = dict(group_by_piece(files, positions))
        for (file, chosen), blocks in zip(groups.items(), self._table.blocks_in(list(groups)), strict=True):
            yield chosen, files[file], blocks, blocks.starts.searchsorted(positions[chosen] - files[file], "right") - 1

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
        for chosen, _, blocks, numbers in self._blocks_at(positions):
            distinct, repeats = np.unique(numbers, return_inverse=True)
            sizes[chosen] = self._element_bytes(blocks, distinct)[repeats]
        return sizes

    def _bytes_between(self, starts: Array, stops: Array) -> Array:
        if self._fixed_bytes is not None:
            return np.asarray((stops - starts) * (self._fixed_bytes + INDEX_BYTES))
        sizes, starts = np.zeros(len(starts)), starts.copy()
        # Each round takes every unfinished stretch to the end of a block.
        while len(unfinished := np.flatnonzero(starts < stops)):
            for chosen, origin, blocks, numbers in self._blocks_at(starts[unfinished]):
                own = unfinished[chosen]
                ends = np.minimum(stops[own], origin + blocks.starts[numbers + 1])
                sizes[own] += (ends - starts[own]) * self._element_bytes(blocks, numbers)
                starts[own] = ends
        return sizes

    def _read(self, starts: Array, stops: Array, is_uncut: bool = False) -> list[Any]:
        if is_uncut:
            return [self._table.read_uncut(starts, stops, self._columns)]
        return [self._table.read(starts, stops, self._columns, self._in_a_pass)]

    def window(self, stretches: Sequence[Range]) -> list[ReadTask]:
        """Tasks that read some stretches which are held together, to be picked from."""
        if len(stretches) <= _FEW_STRETCHES:
            return list(self.in_order(stretches))
        starts, stops = np.array(stretches).T
        sizes = self._bytes_between(starts, stops)
        # Two windows are read at a time. One that is read in a single task needn't be copied together.
        count = min(self.threads, thread_count(None)) // 2 if self._costs.reads_parts_of_blocks else self.threads
        uncut = any(dtypes.is_string(self._table.outline.columns[number].dtype) for number in self._columns)
        return [
            ReadTask(partial(self._read, starts[own], stops[own], uncut), sizes[own].sum(), uncut)
            for own in _groups(sizes, sizes.sum() // max(1, count) + 1)
        ]

    def in_order(self, stretches: Sequence[Range], batches: range = range(0)) -> Iterator[ReadTask]:
        """Tasks that read some stretches, one after another.

        For a single stretch, `batches` has the positions at which batches end. Chunks end there too if that is free.
        """
        task_bytes = self._costs.task_bytes
        if len(stretches) > _FEW_STRETCHES:
            starts, stops = np.array(stretches).T
            sizes = self._bytes_between(starts, stops)
            if sizes.max() <= task_bytes:
                groups = _groups(sizes, task_bytes)
                yield from (ReadTask(partial(self._read, starts[own], stops[own]), sizes[own].sum()) for own in groups)
                return
        reads: Iterator[_Stretch] = (read for start, stop in stretches for read in self._long_reads(start, stop))
        if batches.step > 1 and self._costs.gathers and len(stretches) == 1:
            reads = _ending_with(batches, reads, _MAX_TASK_BYTES)
        # Every thread should get a few tasks.
        share = sum(stop - start for start, stop in stretches) * self._average_bytes / (4 * self.threads)
        reads_per_task = max(1, int(min(share, _MAX_TASK_BYTES) // task_bytes))
        group: list[_Stretch] = []
        for read in reads:
            if group and sum(own.size for own in group) + read.size > reads_per_task * task_bytes:
                yield self._task_of(group)
                group = []
            group.append(read)
            if len(group) == reads_per_task:
                yield self._task_of(group)
                group = []
        if group:
            yield self._task_of(group)

    def _task_of(self, reads: list[_Stretch]) -> ReadTask:
        def read() -> list[Any]:
            return [chunk for start, stop, _ in reads for chunk in self._read(np.array([start]), np.array([stop]))]

        return ReadTask(read, sum(own.size for own in reads))

    def _long_reads(self, start: int, stop: int) -> Iterator[_Stretch]:
        """Each ends with a block, so that none is decoded twice."""
        floor = 0 if self._fixed_bytes is None else self._floor_bytes
        end, size, cost = start, 0.0, 0.0
        for count, element_bytes in self._blocks_between(start, stop):
            block_cost = count * max(element_bytes, floor)
            if end > start and cost + block_cost > self._costs.task_bytes:
                yield _Stretch(start, end, size)
                start, size, cost = end, 0.0, 0.0
            end += count
            size += count * element_bytes
            cost += block_cost
        yield _Stretch(start, end, size)

    def _blocks_between(self, start: int, stop: int) -> Iterator[tuple[int, float]]:
        """For each block, how many of the elements it has and the size of one. Files are looked into as it goes."""
        files = self._placement.file_starts
        ahead = int(_READS_AT_ONCE * self._costs.task_bytes / (self._placement.element_bytes + INDEX_BYTES))
        while start < stop:
            first = int(files.searchsorted(start, "right")) - 1
            last = min(first + _FILES_AT_ONCE, int(files.searchsorted(start + ahead, "right")), len(files) - 1)
            end = min(stop, int(files[last]))
            pieces = [piece for piece in overlaps(files, start, end) if piece[1] < piece[2]]
            for (_, low, high), blocks in zip(pieces, self._table.blocks_in([own[0] for own in pieces]), strict=True):
                touched = overlaps(blocks.starts, low, high)
                while some := list(islice(touched, _BLOCKS_AT_ONCE)):
                    numbers, lows, highs = np.array(some).T
                    yield from zip((highs - lows).tolist(), self._element_bytes(blocks, numbers).tolist(), strict=True)
            start = end

    def scattered(self, positions: Array, sizes: Array) -> list[ReadTask]:
        """Tasks that read single elements of these sizes. Unless the table gathers, the positions ascend."""
        costs, begins_block = sizes + float(_SCATTERED_READ_BYTES), None
        if not self._costs.gathers:
            begins_block = np.zeros(len(positions), bool)
            for chosen, _, blocks, numbers in self._blocks_at(positions):
                is_first = begins_block[chosen] = np.diff(numbers, prepend=-1) > 0
                in_parts = self._costs.reads_parts_of_blocks
                costs[chosen[is_first]] += _VISIT_BYTES if in_parts else blocks.raw_bytes(numbers[is_first])
        return [
            ReadTask(partial(self._read, positions[own], positions[own] + 1), sizes[own].sum())
            for own in _groups(costs, self._costs.task_bytes, begins_block)
        ]
