"""Dividing wanted elements into tasks of about equal size in bytes, however unevenly large the elements are."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from snapshot_io._formats.table import Table
from snapshot_io._limits import KIB
from snapshot_io._order.base import INDEX_BYTES, overlaps
from snapshot_io._profiling.stages import timed
from snapshot_io._types.columns import Chunk, join_chunks
from snapshot_io._types.dtypes import Array
from snapshot_io._types.specs import fixed_bytes

# Wanted elements that are further apart than this are read separately.
_MAX_SKIPPED_BYTES = 128 * KIB
# Every handover to a thread costs, so a task on a local disk makes several reads.
_MAX_LONG_READS = 4
_MAX_SHORT_READS = 16
# Finding a column costs about as much as decoding this share of its block.
_LEAST_SHARE = 1 / 32

join = timed("decode")(join_chunks)
take = timed("decode")(Chunk.take)


class Reads(NamedTuple):
    """One task, and about how many bytes its result holds."""

    read: Callable[[], list[Chunk]]
    size: float


class _Stretch(NamedTuple):
    start: int
    stop: int
    size: float


class ReadPlanner:
    """Plans the reads of some columns. Positions are those in storage."""

    def __init__(self, table: Table, columns: Sequence[int], threads: int) -> None:
        self._table = table
        self._columns = columns
        self._blocks = table.blocks()
        self._task_bytes = table.costs.task_bytes
        self._is_remote = table.costs.parallel_reads > 1
        sizes = [fixed_bytes(table.outline.columns[number]) for number in columns]
        self._fixed_bytes = None if None in sizes else sum(size or 0 for size in sizes)
        average = self._blocks.element_bytes
        is_narrow = table.costs.reads_parts_of_blocks and self._fixed_bytes is not None
        self._floor_bytes = average * _LEAST_SHARE if is_narrow else average
        self._average_bytes = max(self._fixed_bytes or 0, self._floor_bytes) + INDEX_BYTES
        # More threads would only take turns at the GIL.
        mostly_python = table.costs.decodes_in_python or 8 * self._average_bytes < average
        self.threads = 1 if mostly_python and not self._is_remote else threads

    def element_bytes(self, blocks: Array) -> Array:
        """What an element of each of these blocks holds in memory, once it is read."""
        if self._fixed_bytes is not None:
            return np.full(len(blocks), self._fixed_bytes + INDEX_BYTES)
        distinct, repeats = np.unique(blocks, return_inverse=True)
        counts = self._blocks.starts[distinct + 1] - self._blocks.starts[distinct]
        return np.asarray((self._table.block_bytes(distinct) / counts + INDEX_BYTES)[repeats])

    def bytes_at(self, positions: Array) -> Array:
        return self.element_bytes(self._blocks.starts.searchsorted(positions, "right") - 1)

    def contiguous(self, stretches: Sequence[tuple[int, int]]) -> Iterator[Reads]:
        """Tasks that read these stretches, one after another."""
        num_reads = sum(stop - start for start, stop in stretches) * self._average_bytes // self._task_bytes
        reads_per_task = 1 if self._is_remote else min(max(1, num_reads // (4 * self.threads)), _MAX_LONG_READS)
        group: list[_Stretch] = []
        size = 0.0
        for read in self._long_reads(stretches):
            if group and size + read.size > reads_per_task * self._task_bytes:
                yield Reads(partial(self._read_stretches, group), size)
                group, size = [], 0.0
            group.append(read)
            size += read.size
            if len(group) == reads_per_task:
                yield Reads(partial(self._read_stretches, group), size)
                group, size = [], 0.0
        if group:
            yield Reads(partial(self._read_stretches, group), size)

    def _long_reads(self, stretches: Sequence[tuple[int, int]]) -> Iterator[_Stretch]:
        """Each ends with a block, so that none is decoded twice, and lies in one file, so that requests overlap."""
        files = self._blocks.file_starts
        in_one_file = (
            (int(files[file]) + first, int(files[file]) + last)
            for start, stop in stretches
            for file, first, last in overlaps(files, start, stop)
            if first < last
        )
        # The sizes for a window's many stretches are asked for together, and those for one long stretch as it goes.
        groups = [list(in_one_file)] if len(stretches) > 1 else ([stretch] for stretch in in_one_file)
        for group in groups:
            parts = [list(overlaps(self._blocks.starts, start, stop)) for start, stop in group]
            sizes = iter(self.element_bytes(np.array([block for own in parts for block, _, _ in own])).tolist())
            for (start, _), own in zip(group, parts, strict=True):
                yield from self._joined_blocks(start, [(last - first, next(sizes)) for _, first, last in own])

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

    def _read_stretches(self, stretches: list[_Stretch]) -> list[Chunk]:
        return self._table.read([(start, stop) for start, stop, _ in stretches], self._columns)

    def scattered(self, wanted: Array, sizes: "Array | None" = None) -> list[Reads]:
        """Tasks that read the elements at ascending positions, which have these sizes or else the average."""
        average = self._blocks.element_bytes
        block_steps = np.diff(self._blocks.starts.searchsorted(wanted, "right"))
        apart = block_steps > 0
        if self._is_remote:
            # One request serves neighbouring blocks of a file, up to a task's worth.
            in_other_file = np.diff(self._blocks.file_starts.searchsorted(wanted, "right")) > 0
            in_other_task = np.diff(wanted * average // self._task_bytes) > 0
            apart &= (block_steps > 1) | in_other_file | in_other_task
        if self._table.costs.reads_parts_of_blocks:
            apart |= (np.diff(wanted) - 1) * average > _MAX_SKIPPED_BYTES
        cuts = np.concatenate([[0], np.flatnonzero(apart) + 1, [len(wanted)]])
        read_sizes = np.diff(cuts) * average if sizes is None else np.add.reduceat(sizes, cuts[:-1])
        # Where a read is a round trip, each gets a task of its own.
        cost_of_a_read = self._task_bytes / (1 if self._is_remote else _MAX_SHORT_READS)
        decoded = (wanted[cuts[1:] - 1] - wanted[cuts[:-1]] + 1) * average
        costs = np.maximum(decoded, read_sizes) + cost_of_a_read
        tasks: list[Reads] = []
        group: list[Array] = []
        size = cost = 0.0
        for (first, last), read_size, read_cost in zip(
            pairwise(cuts.tolist()), read_sizes.tolist(), costs.tolist(), strict=True
        ):
            group.append(wanted[first:last])
            size += read_size
            cost += read_cost
            if cost >= self._task_bytes or last == len(wanted):
                tasks.append(Reads(partial(self._read_rows, group), size))
                group, size, cost = [], 0.0, 0.0
        return tasks

    def _read_rows(self, reads: list[Array]) -> list[Chunk]:
        chunks = []
        for rows in reads:
            # One at a time, so that only the wanted rows of each range are held.
            (chunk,) = self._table.read([(int(rows[0]), int(rows[-1]) + 1)], self._columns)
            chunks.append(chunk if chunk.size == len(rows) else take(chunk, rows - rows[0]))
        return [join(chunks)]
