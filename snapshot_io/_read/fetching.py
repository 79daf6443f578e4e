"""The fetcher, which runs an order's reads on threads and turns their results into chunks, and a cursor over those."""

from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice, pairwise, starmap
from typing import Any, NamedTuple

import numpy as np

from snapshot_io import _kernels
from snapshot_io._base.allocator import RECYCLER, keep_freed_buffers
from snapshot_io._base.limits import KIB, MIB
from snapshot_io._base.profiling import timed
from snapshot_io._base.threads import in_background, run_ahead, run_together
from snapshot_io._columns.columns import Chunk, TensorSpec, fixed_bytes, interleaved
from snapshot_io._columns.containers import offsets_of, ranges_joined
from snapshot_io._columns.dtypes import Array
from snapshot_io._formats.table import Pickable, Range, Table, join, take
from snapshot_io._order.base import GATHER_BYTES, Order, SpanGroup, elements_read, group_by_piece
from snapshot_io._read.batching import Joiner
from snapshot_io._read.planning import ReadPlanner, ReadTask

# Orders size their groups by the average element. One that is this much larger than planned is read in several passes.
_TOLERATED_EXCESS = 1.5
# Large beside the usual pages, and beside those of version 1001 or of a high level of zstd.
_LARGE_ELEMENT_BYTES = 2 * KIB
_HUGE_ELEMENT_BYTES = 32 * KIB
_SPARSE = 32
_ELEMENTS_WORTH_A_THREAD = 64
# So few are read at once. Planning would fetch the headers of all the blocks, where a table can read parts of those.
_FEW_ELEMENTS, _FEW_IN_PARTS = 4, 16
_MANY_FILES = 100
MOST_STREAMS = 16  # That read ahead side by side.


class _Picks(NamedTuple):
    """The rows to take from a window, with the number of its elements, their average size, and its tasks."""

    num_held: int
    rows: Array
    element_bytes: float
    num_tasks: int


@dataclass(frozen=True)
class _Step:
    """A task. Its chunks are passed on, or with `picks` held until all that those are taken from have come."""

    reads: ReadTask
    picks: _Picks | None = None

    def __call__(self) -> tuple["_Step", list[Any]]:
        return self, self.reads.read()


class _Window:
    """The elements that rows are picked from, as they come in."""

    def __init__(self, size: int, specs: Sequence[TensorSpec]) -> None:
        self.filled = 0
        self.picks_with_the_gil = any(fixed_bytes(spec) is None for spec in specs)
        self._size = size
        self._joiner = Joiner(size, specs)
        self._parts: list[Pickable] = []

    def add(self, part: Any, as_it_is: bool) -> None:
        self.filled += part.size
        if as_it_is:
            self._parts.append(part)
            return
        self._joiner.add(part)
        if self.filled == self._size:
            self._parts.append(self._joiner.finish())

    @timed("decode")
    def take(self, rows: Array) -> Chunk:
        if len(self._parts) == 1:
            return self._parts[0].take(rows)
        cuts = offsets_of([part.size for part in self._parts])
        places = dict(group_by_piece(cuts, rows))
        chunks = [self._parts[number].take(rows[own] - cuts[number]) for number, own in places.items()]
        return interleaved(chunks, list(places.values()))


class Fetcher:
    """A reader of some columns of a table, in an order or at given positions."""

    def __init__(self, table: Table, columns: Sequence[int], threads: int) -> None:
        self._table = table
        self._columns = columns
        self._threads = threads

    def chunks(self, order: Order, batch_size: int = 1) -> Generator[Chunk, None, None]:
        """All the elements of an order. Chunks that have to be gathered anyway are made to end where batches do."""
        keep_freed_buffers()
        room = max(GATHER_BYTES, order.mixing.window_bytes if order.mixing else 0)
        planner = ReadPlanner(self._table, self._columns, self._threads)
        steps = self._steps(planner, order.plan(0, order.length), room, batch_size)
        threads, specs = planner.threads, [self._table.outline.columns[number] for number in self._columns]
        held: _Window | None = None
        done = 0
        with RECYCLER, closing(self._results(steps, threads, order)) as results:
            for step, chunks in results:
                if (picks := step.picks) is None:
                    done += sum(chunk.size for chunk in chunks)
                    yield from chunks
                    continue
                held = held or _Window(picks.num_held, specs)
                while chunks:
                    held.add(chunks.pop(0), as_it_is=step.reads.is_uncut)
                if held.filled == picks.num_held:
                    yield from _picked(held, picks, -done % batch_size, batch_size, threads)
                    done += len(picks.rows)
                    held = None

    def _results(
        self, steps: Generator[_Step, None, None], threads: int, order: Order
    ) -> Generator[tuple[_Step, list[Any]], None, None]:
        costs = self._table.costs
        # Planning reads indexes, so where a read waits, it runs ahead too.
        with closing(in_background(steps, min(threads, costs.parallel_reads))) as planned:
            upcoming: Iterator[_Step] = planned
            copies = 1
            # The first window opens what later ones find open, so reading the next beside it would only delay it.
            if order.mixing and costs.parallel_reads > 1:
                # The next ones are under way before it is handed on.
                upcoming = chain(list(starmap(_finished, run_ahead(_one_window(planned), threads))), planned)
                # A read that waits holds the stored bytes too, and many small ones leave spare buffers behind.
                copies = 2 if order.mixing.window_bytes >= GATHER_BYTES else 3
            elif order.mixing and costs.gathers and len(self._table.placement().file_starts) > _MANY_FILES:
                yield from run_ahead(_one_window(planned), threads)
            yield from run_ahead(upcoming, threads, lambda step: copies * step.reads.size)

    def gather(self, positions: Array) -> Chunk:
        """The elements at some positions in storage, in that order."""
        table, element_bytes = self._table, self._table.placement().element_bytes
        few = _FEW_IN_PARTS if table.costs.reads_parts_of_blocks else _FEW_ELEMENTS
        if table.costs.gathers or len(positions) <= few:
            count = min(self._threads, len(positions) // _ELEMENTS_WORTH_A_THREAD)
            if count < 2 or element_bytes < _LARGE_ELEMENT_BYTES:
                return table.read(positions, positions + 1, self._columns)
            parts = np.array_split(positions, count)
            return join(run_together([partial(table.read, own, own + 1, self._columns) for own in parts]))
        planner = ReadPlanner(table, self._columns, self._threads, in_a_pass=False)
        wanted, rows = np.unique(positions, return_inverse=True)
        tasks = [task.read for task in planner.scattered(wanted, np.full(len(wanted), element_bytes))]
        # Without the kernels, short reads are mostly Python, and threads that don't wait would only take turns.
        threads = min(len(tasks), planner.threads, len(tasks) if _kernels.compiled else table.costs.parallel_reads)
        chunk = join([chunk for chunks in run_ahead(tasks, threads) for chunk in chunks])
        return chunk if np.array_equal(rows, np.arange(chunk.size)) else take(chunk, rows)

    def _steps(
        self, planner: ReadPlanner, plan: Iterable["SpanGroup | Array"], room: int, batch_size: int
    ) -> Generator[_Step, None, None]:
        done = 0
        for group in plan:
            if not isinstance(group, SpanGroup):
                yield from self._in_passes(planner, group, room)
                done += len(group)
            elif group.picks is None:
                start, stop = group.stretches[0]
                batches = range(start - done % batch_size, stop, batch_size)
                yield from map(_Step, planner.in_order(group.stretches, batches))
                done += elements_read(group)
            else:
                yield from self._window(planner, group, room)
                done += len(group.picks)

    def _window(self, planner: ReadPlanner, group: SpanGroup, room: int) -> Iterator[_Step]:
        stretches, rows = _in_stored_order(*group, always=not self._table.costs.gathers)
        tasks = planner.window(stretches)
        size, count = sum(task.size for task in tasks), elements_read(group)
        if size <= _TOLERATED_EXCESS * room:
            return _held(tasks, count, rows, size / count)
        return self._in_passes(planner, ranges_joined(*np.array(stretches).T)[rows], room)

    def _in_passes(self, planner: ReadPlanner, positions: Array, room: int) -> Iterator[_Step]:
        """Each pass gathers as many of the next elements as fit in `room` bytes."""
        sizes = planner.bytes_at(positions)
        # Reading in stored order pays only where wanted elements share pages.
        is_sparse = _SPARSE * len(positions) <= self._table.length()
        if self._table.costs.gathers and sizes.mean() >= (_LARGE_ELEMENT_BYTES if is_sparse else _HUGE_ELEMENT_BYTES):
            yield from map(_Step, planner.scattered(positions, sizes))
            return
        cuts = []
        if sizes.sum() > _TOLERATED_EXCESS * room:
            pass_of_each = (sizes.cumsum() - sizes) // room
            cuts = (np.flatnonzero(np.diff(pass_of_each)) + 1).tolist()
        for start, stop in pairwise([0, *cuts, len(positions)]):
            wanted, firsts, rows = np.unique(positions[start:stop], return_index=True, return_inverse=True)
            own_sizes = sizes[start:stop]
            yield from _held(planner.scattered(wanted, own_sizes[firsts]), len(wanted), rows, own_sizes.mean())


def _in_stored_order(stretches: list[Range], rows: Any, always: bool) -> tuple[list[Range], Array]:
    """The same elements from ascending stretches that don't meet. Unless `always`, only if most of them did meet."""
    starts, stops = np.array(stretches).T
    ascending = np.argsort(starts, kind="stable")
    is_apart = starts[ascending[1:]] != stops[ascending[:-1]]
    if not always and 2 * is_apart.sum() >= len(is_apart):
        return stretches, rows
    sizes = stops - starts
    shifts = -offsets_of(sizes)[:-1]
    shifts[ascending] += offsets_of(sizes[ascending])[:-1]
    firsts, lasts = ascending[np.append(True, is_apart)], ascending[np.append(is_apart, True)]
    return list(zip(starts[firsts].tolist(), stops[lasts].tolist(), strict=True)), rows + shifts.repeat(sizes)[rows]


def _held(tasks: Sequence[ReadTask], num_held: int, rows: Array, element_bytes: float) -> Iterator[_Step]:
    picks = _Picks(num_held, rows, element_bytes, len(tasks))
    return (_Step(task, picks) for task in tasks)


def _one_window(steps: Iterator[_Step]) -> Iterator[_Step]:
    for first in islice(steps, 1):
        yield first
        yield from islice(steps, first.picks.num_tasks - 1 if first.picks else 0)


def _finished(step: _Step, chunks: list[Any]) -> _Step:
    """A step that only gives its chunks again. It holds no memory once they are taken out of their list."""
    return _Step(step.reads._replace(read=lambda: chunks), step.picks)


def _picked(window: _Window, picks: _Picks, to_end_of_batch: int, batch_size: int, threads: int) -> Iterator[Chunk]:
    """The picked rows, in chunks of whole batches and about 1 MiB, after one that completes the present batch."""
    step = max(1, int(MIB / picks.element_bytes) // batch_size) * batch_size
    cuts = [0, *range(to_end_of_batch or step, len(picks.rows), step), len(picks.rows)]
    tasks = (partial(window.take, picks.rows[start:stop]) for start, stop in pairwise(cuts))
    is_parallel = len(cuts) > 3 and not window.picks_with_the_gil
    return run_ahead(tasks, threads if is_parallel else 1, lambda task: step * picks.element_bytes)


class ChunkCursor:
    """A cursor that hands out the elements of some chunks in any amounts, with no copy.

    Nobody may ask for more than it has.
    """

    def __init__(self, chunks: Generator[Chunk, None, None]) -> None:
        self._chunks = chunks
        self._chunk = Chunk(0, [])
        self._taken = 0

    def ready(self) -> int:
        """How many elements `take` can give in one piece."""
        while self._taken == self._chunk.size:
            self._chunk, self._taken = next(self._chunks), 0
        return self._chunk.size - self._taken

    def take(self, count: int) -> list[Chunk]:
        pieces = []
        while count:
            size = min(count, self.ready())
            pieces.append(self._chunk.cut(self._taken, self._taken + size))
            self._taken += size
            count -= size
        return pieces

    def close(self) -> None:
        self._chunks.close()


def threads_for_each(threads: int, streams: int) -> int:
    """Every stream with threads reads ahead, so many streams get fewer."""
    if streams > MOST_STREAMS:
        return 1
    return min(threads, max(2, 4 * threads // max(1, streams)))
