"""Many small reads of a file served from a few merged ones."""

import bisect
from collections.abc import Iterable
from typing import Any

from snapshot_io._limits import KIB
from snapshot_io._storage.base import InputFile

# Wide enough for the headers between two blocks, and narrow enough to leave out a column that isn't wanted.
_MERGE_GAP = 4 * KIB


def _merged(ranges: Iterable[tuple[int, int]]) -> list[tuple[int, int]]:
    spans: list[list[int]] = []
    for offset, size in sorted(ranges):
        if spans and offset <= spans[-1][1] + _MERGE_GAP:
            spans[-1][1] = max(spans[-1][1], offset + size)
        elif size:
            spans.append([offset, offset + size])
    return [(start, stop - start) for start, stop in spans]


class Prefetched(InputFile):
    """`file`, with the ranges (offset, size) that are about to be read already in memory."""

    def __init__(self, file: InputFile, ranges: Iterable[tuple[int, int]]) -> None:
        spans = _merged(ranges)
        self._file = file
        self._offsets = [offset for offset, _ in spans]
        self._fetched = [memoryview(data) for data in file.read_many(spans)]

    def size(self) -> int:
        return self._file.size()

    def read(self, offset: int, size: int) -> Any:
        span = bisect.bisect_right(self._offsets, offset) - 1
        if span >= 0 and (start := offset - self._offsets[span]) + size <= len(self._fetched[span]):
            return self._fetched[span][start : start + size]
        return self._file.read(offset, size)


class Loaded(InputFile):
    """A stretch of a file, held in memory. Nothing outside it may be read."""

    def __init__(self, offset: int, data: Any) -> None:
        self._offset = offset
        self._data = memoryview(data)

    def size(self) -> int:
        return self._offset + len(self._data)

    def read(self, offset: int, size: int) -> Any:
        return self._data[offset - self._offset : offset - self._offset + size]
