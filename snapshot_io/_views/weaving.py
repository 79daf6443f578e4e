"""Reading a long run of a mix: some elements of each source, which are then copied into turn."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from functools import partial
from typing import NamedTuple

from snapshot_io._limits import KIB, MIB
from snapshot_io._order.base import Run
from snapshot_io._order.mixture import Mixture
from snapshot_io._threads import run_ahead
from snapshot_io._types.columns import Chunk
from snapshot_io._views.composed import Chunks, chunk_length, weave
from snapshot_io._views.taps import Tap, threads_for_each

# A chunk is small enough for the processor's cache, unless that would leave too little for each source.
_CHUNK_BYTES = MIB
_BYTES_FOR_A_SOURCE = 128 * KIB
_MAX_CHUNK_BYTES = 8 * MIB


class Strand(NamedTuple):
    """The two ways to read a range of one source's elements."""

    stream: Callable[[int, int, int], Chunks]  # On some number of threads.
    read: Callable[[int, int], Chunk] | None  # Only where that is as cheap in small pieces.


def woven(mixture: Mixture, run: Run, strands: Mapping[int, Strand], threads: int, batch_size: int) -> Chunks:
    ranges = mixture.ranges(run.start, run.stop)
    used = [number for number, (first, last) in enumerate(ranges) if first < last]
    streamed = [number for number in used if strands[number].read is None]
    own_threads = threads_for_each(threads, len(streamed))
    taps = {number: Tap(strands[number].stream(*ranges[number], own_threads)) for number in streamed}
    chunk_bytes = min(max(_CHUNK_BYTES, len(used) * _BYTES_FOR_A_SOURCE), _MAX_CHUNK_BYTES)
    step = chunk_length(chunk_bytes / max(8, mixture.element_bytes), batch_size)

    def make_chunk(start: int, stop: int, taken: dict[int, list[Chunk]]) -> Chunk:
        chunks, places = [], []
        for number, first, own in mixture.deal_range(start, stop):
            read = strands[number].read
            done = 0
            for chunk in taken[number] if read is None else [read(first, first + len(own))]:
                chunks.append(chunk)
                places.append(own[done : done + chunk.size])
                done += chunk.size
        return weave(chunks, places)

    def tasks() -> Iterator[Callable[[], Chunk]]:
        start = run.start
        while start < run.stop:
            stop, taken = _take_turns(mixture, start, min(start + step - (start - run.start) % step, run.stop), taps)
            yield partial(make_chunk, start, stop, taken)
            start = stop

    try:
        with closing(run_ahead(tasks(), threads if len(taps) < len(used) else 1, lambda _: chunk_bytes)) as chunks:
            yield from chunks
    finally:
        for tap in taps.values():
            tap.close()


def _take_turns(mixture: Mixture, start: int, stop: int, taps: Mapping[int, Tap]) -> tuple[int, dict[int, list[Chunk]]]:
    """What the taps give to a range, and its end, which is earlier where elements are far larger than the average."""
    ranges = mixture.ranges(start, stop) if taps else []
    for number, tap in taps.items():
        first, last = ranges[number]
        if (count := tap.fill(last - first, _MAX_CHUNK_BYTES)) < last - first:
            stop = mixture.position_of(number, first + count)
            ranges = mixture.ranges(start, stop)
    return stop, {number: tap.take(ranges[number][1] - ranges[number][0]) for number, tap in taps.items()}
