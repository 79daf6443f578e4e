"""Reading a long run of a mix: some elements of each source, which are then copied into turn."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from snapshot_io._allocator import keep_freed_buffers
from snapshot_io._limits import KIB, MIB
from snapshot_io._order.base import Run
from snapshot_io._order.mixture import Mixture
from snapshot_io._order.permutation import scramble
from snapshot_io._threads import run_ahead
from snapshot_io._types.columns import Chunk
from snapshot_io._types.dtypes import INT64, Array
from snapshot_io._views.composed import Chunks, chunk_length, weave
from snapshot_io._views.taps import Tap, threads_for_each

# Each chunk makes a read of every source, so it is larger where there are many.
_CHUNK_BYTES = 3 * MIB
_BYTES_FOR_A_SOURCE = 128 * KIB
_MAX_CHUNK_BYTES = 8 * MIB
_SAMPLES_IN_A_CHUNK = 64
_CHUNKS_SAMPLED_AT_ONCE = 32

BytesAt = Callable[[Array], Array]  # The sizes of the elements at some positions in storage.


class Strand(NamedTuple):
    """The two ways to read a range of one source's elements."""

    stream: Callable[[int, int, int], Chunks]  # On some number of threads.
    read: Callable[[int, int], Chunk] | None  # Only where that is as cheap in small pieces.


@dataclass(frozen=True)
class _Task:
    """Makes the chunk [start, stop) of a mixture, for which the strands that are streamed have given `taken`."""

    mixture: Mixture
    strands: Mapping[int, Strand]
    start: int
    stop: int
    size: float
    taken: Mapping[int, list[Chunk]]

    def __call__(self) -> Chunk:
        chunks, places = [], []
        for number, first, own in self.mixture.deal_range(self.start, self.stop):
            read, done = self.strands[number].read, 0
            for chunk in self.taken[number] if read is None else [read(first, first + len(own))]:
                chunks.append(chunk)
                places.append(own[done : done + chunk.size])
                done += chunk.size
        return weave(chunks, places)


def woven(run: Run, strands: Mapping[int, Strand], bytes_at: BytesAt | None, threads: int, batch_size: int) -> Chunks:
    """`bytes_at` is None if all elements have the same size."""
    mixture = run.order
    assert isinstance(mixture, Mixture)
    ranges = mixture.ranges(run.start, run.stop)
    used = [number for number, (first, last) in enumerate(ranges) if first < last]
    streamed = [number for number in used if strands[number].read is None]
    own_threads = threads_for_each(threads, len(streamed))
    taps = {number: Tap(strands[number].stream(*ranges[number], own_threads)) for number in streamed}
    chunk_bytes = min(max(_CHUNK_BYTES, len(used) * _BYTES_FOR_A_SOURCE), _MAX_CHUNK_BYTES)
    step = chunk_length(chunk_bytes / max(8, mixture.element_bytes), batch_size)
    keep_freed_buffers(2 * _MAX_CHUNK_BYTES)

    def tasks() -> Iterator[_Task]:
        for start, stop, size in _chunk_ranges(run, step, bytes_at):
            own = mixture.ranges(start, stop) if taps else []
            taken = {number: tap.take(own[number][1] - own[number][0]) for number, tap in taps.items()}
            yield _Task(mixture, strands, start, stop, size, taken)

    try:
        with closing(run_ahead(tasks(), threads if len(taps) < len(used) else 1, lambda task: task.size)) as chunks:
            yield from chunks
    finally:
        for tap in taps.values():
            tap.close()


def _chunk_ranges(run: Run, step: int, bytes_at: BytesAt | None) -> Iterator[tuple[int, int, float]]:
    """Ranges of `step` elements, or of fewer where those are far larger than the average, with their sizes."""
    for first in range(run.start, run.stop, step * _CHUNKS_SAMPLED_AT_ONCE):
        starts = np.arange(first, min(first + step * _CHUNKS_SAMPLED_AT_ONCE, run.stop), step)
        stops = np.minimum(starts + step, run.stop)
        sizes = np.full(len(starts), run.order.element_bytes)
        if bytes_at is not None:
            # At random, since evenly spaced samples could all come from one source.
            draws = (scramble(np.arange(_SAMPLES_IN_A_CHUNK), 0) >> np.uint64(1)).astype(INT64)
            samples = starts[:, None] + draws % (stops - starts)[:, None]
            sizes = bytes_at(run.order.locate(samples.reshape(-1))).reshape(samples.shape).max(axis=1)
        for start, stop, size in zip(starts.tolist(), stops.tolist(), sizes.tolist(), strict=True):
            length = step if size <= 4 * run.order.element_bytes else max(1, int(_MAX_CHUNK_BYTES / size))
            for own in range(start, stop, length):
                yield own, min(own + length, stop), min(length, stop - own) * size
