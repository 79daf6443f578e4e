"""Reading a long run of a mix: each source is a stream, and their elements are copied into turn."""

from collections.abc import Callable

import numpy as np

from snapshot_io._limits import MIB
from snapshot_io._order.base import INDEX_BYTES
from snapshot_io._order.chaining import Placed
from snapshot_io._order.mixture import Mixture
from snapshot_io._types.dtypes import INT64
from snapshot_io._views.composed import Chunks, Tap, threads_for_each
from snapshot_io._views.reads import join, take


def woven(
    mixture: Mixture,
    start: int,
    stop: int,
    stream: Callable[[Placed, int, int, int], Chunks],
    threads: int,
    batch_size: int,
) -> Chunks:
    """`stream` reads a range of one strand, on some number of threads."""
    ranges = mixture.ranges(start, stop)
    threads = threads_for_each(threads, sum(first < last for first, last in ranges))
    taps = [Tap(stream(strand, *own, threads)) for strand, own in zip(mixture.strands, ranges, strict=True)]
    step = max(1, int(MIB / (mixture.element_bytes + INDEX_BYTES)))
    try:
        for first in range(start, stop, step):
            positions = np.arange(first, min(first + step, stop)) + mixture.first
            pieces, rows, done = [], np.empty(len(positions), INT64), 0
            for source, chosen, _ in mixture.schedule.deal(positions):
                pieces += taps[source].take(len(chosen))
                rows[chosen] = np.arange(done, done + len(chosen))
                done += len(chosen)
            yield take(join(pieces), rows)
    finally:
        for tap in taps:
            tap.close()
