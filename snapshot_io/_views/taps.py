"""Reading several streams of chunks in step."""

from collections.abc import Generator

from snapshot_io._types.columns import Chunk

_MOST_STREAMS_WITH_THREADS = 16


class Tap:
    """Hands out the elements of a stream in any amounts, with no copy. Nobody may ask for more than it has."""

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
    if streams > _MOST_STREAMS_WITH_THREADS:
        return 1
    return min(threads, max(2, 4 * threads // max(1, streams)))
