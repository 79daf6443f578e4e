"""Turning an order into reads on threads, and their results into chunks of elements."""

from collections import deque
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing
from functools import partial
from itertools import islice, pairwise
from typing import NamedTuple

import numpy as np

from snapshot_io._formats.interface import Source, Task
from snapshot_io._limits import KIB, MIB
from snapshot_io._order.base import INDEX_BYTES, Spans
from snapshot_io._profiling.stages import timed
from snapshot_io._threads import run_ahead
from snapshot_io._values.columns import Chunk, join_chunks
from snapshot_io._values.dtypes import Array

# Wanted elements that are further apart than this are read separately.
_MAX_SKIPPED_BYTES = 128 * KIB

_join = timed("decode")(join_chunks)
_take = timed("decode")(Chunk.take)


class _Step(NamedTuple):
    """What to do with a task's chunks: pass them on, hold them, or pick from all that are held."""

    hold: bool
    picks: "Array | None" = None


class Fetcher:
    def __init__(self, source: Source, columns: Sequence[int], threads: int) -> None:
        self._source = source
        self._columns = columns
        blocks = source.blocks()
        self._starts = blocks.starts
        self._element_bytes = blocks.element_bytes
        # A narrow selection is read many blocks at a time, or handing out the reads would cost more than they do.
        wanted = max(source.element_bytes_in(columns), self._element_bytes / 32) + INDEX_BYTES
        # Counted in blocks, which are about equally large even where elements are not.
        self._per_block = max(1.0, self._starts[-1] / max(1, len(self._starts) - 1))
        self._blocks_per_read = max(1, int(source.storage.task_bytes / (wanted * self._per_block)))
        # More threads would only take turns at the GIL.
        mostly_python = source.decodes_in_python or 8 * wanted < self._element_bytes
        self._threads = 1 if mostly_python and source.storage.parallel_reads == 1 else threads

    def chunks(self, plan: Iterable["Spans | Array"], batch_size: int = 1) -> Generator[Chunk, None, None]:
        """The planned elements. Chunks that have to be gathered anyway are made to end where batches do."""
        steps: deque[_Step] = deque()
        held: list[Chunk] = []
        done = 0
        gather = max(1, int(MIB / (self._element_bytes + INDEX_BYTES)) // batch_size) * batch_size
        with closing(run_ahead(self._tasks(plan, steps), self._threads)) as results:
            for chunks in results:
                hold, picks = steps.popleft()
                if not hold:
                    done += sum(chunk.size for chunk in chunks)
                    yield from chunks
                    continue
                held += chunks
                if picks is not None:
                    window, held = _join(held), []
                    cuts = range(-done % batch_size or gather, len(picks), gather)
                    for start, stop in pairwise([0, *cuts, len(picks)]):
                        yield _take(window, picks[start:stop])
                    done += len(picks)
                    del window

    def gather(self, positions: Array) -> Chunk:
        """The elements at some positions in storage, in that order."""
        tasks, picks = self._scattered(positions)
        chunk = _join(
            [chunk for chunks in run_ahead(tasks, self._threads if len(tasks) > 2 else 1) for chunk in chunks]
        )
        return chunk if np.array_equal(picks, np.arange(chunk.size)) else _take(chunk, picks)

    def _tasks(self, plan: Iterable["Spans | Array"], steps: deque[_Step]) -> Iterator[Task[list[Chunk]]]:
        for group in plan:
            tasks, picks = (
                (self._contiguous(group), group.picks) if isinstance(group, Spans) else self._scattered(group)
            )
            if picks is None:
                for task in tasks:
                    steps.append(_Step(hold=False))
                    yield task
            else:
                tasks = list(tasks)
                steps.extend([_Step(hold=True)] * (len(tasks) - 1) + [_Step(hold=True, picks=picks)])
                yield from tasks

    def _contiguous(self, spans: Spans) -> Iterable[Task[list[Chunk]]]:
        # Every handover to a thread costs, so with much to read a task makes several reads.
        num_reads = sum(stop - start for start, stop in spans.stretches) / (self._per_block * self._blocks_per_read)
        per_task = max(1, min(int(num_reads) // (4 * self._threads), 4, self._reads_per_task))
        reads = self._reads_for(spans.stretches)
        while group := list(islice(reads, per_task)):
            yield partial(self._read_stretches, group)

    def _reads_for(self, stretches: list[tuple[int, int]]) -> Iterator[tuple[int, int]]:
        starts = self._starts
        for start, stop in stretches:
            while start < stop:
                # A read ends with a block, so that no block is decoded twice.
                block = min(int(starts.searchsorted(start, "right")) + self._blocks_per_read, len(starts)) - 1
                end = min(stop, int(starts[block]))
                yield start, end
                start = end

    def _read_stretches(self, stretches: list[tuple[int, int]]) -> list[Chunk]:
        return [self._source.read(start, stop, self._columns) for start, stop in stretches]

    def _scattered(self, positions: Array) -> tuple[list[Task[list[Chunk]]], Array]:
        wanted, picks = np.unique(positions, return_inverse=True)
        blocks = self._starts.searchsorted(wanted, "right")
        apart = np.diff(blocks) > 0
        if self._source.reads_parts_of_blocks:
            apart |= (np.diff(wanted) - 1) * self._element_bytes > _MAX_SKIPPED_BYTES
        tasks: list[Task[list[Chunk]]] = []
        reads: list[Array] = []
        cost, task_bytes = 0.0, self._source.storage.task_bytes
        for rows in np.split(wanted, np.flatnonzero(apart) + 1):
            reads.append(rows)
            cost += (rows[-1] - rows[0] + 1) * self._element_bytes + task_bytes / self._reads_per_task
            if cost >= task_bytes or rows[-1] == wanted[-1]:
                tasks.append(partial(self._read_rows, reads))
                reads, cost = [], 0.0
        return tasks, picks

    @property
    def _reads_per_task(self) -> int:
        # Where a read is a round trip, each gets a thread.
        return 1 if self._source.storage.parallel_reads > 1 else 16

    def _read_rows(self, reads: list[Array]) -> list[Chunk]:
        chunks = []
        for rows in reads:
            chunk = self._source.read(int(rows[0]), int(rows[-1]) + 1, self._columns)
            chunks.append(chunk if chunk.size == len(rows) else _take(chunk, rows - rows[0]))
        return [_join(chunks)]
