"""Reading several streams of chunks in step."""

from collections import deque
from collections.abc import Generator

from snapshot_io._types.columns import Chunk, estimated_bytes

_MOST_STREAMS_WITH_THREADS = 16


class Tap:
    """Hands out the elements of a stream in any amounts, with no copy. Nobody may ask for more than it has."""

    def __init__(self, chunks: Generator[Chunk, None, None]) -> None:
        self._chunks = chunks
        self._held: deque[Chunk] = deque()

    def ready(self) -> int:
        """How many elements `take` can give in one piece."""
        while not self._held:
            self._pull()
        return self._held[0].size

    def fill(self, count: int, most_bytes: float) -> int:
        """Read on until `count` elements are held, or about `most_bytes`, and return how many of them there are."""
        held = sum(chunk.size for chunk in self._held)
        size = sum(map(_bytes_in, self._held)) if held < count else 0
        while held < count and size < most_bytes:
            chunk = self._pull()
            held += chunk.size
            size += _bytes_in(chunk)
        return min(held, count)

    def _pull(self) -> Chunk:
        chunk = next(self._chunks)
        if chunk.size:
            self._held.append(chunk)
        return chunk

    def take(self, count: int) -> list[Chunk]:
        pieces = []
        while count:
            size = min(count, self.ready())
            chunk = self._held.popleft()
            pieces.append(chunk.cut(0, size))
            if size < chunk.size:
                self._held.appendleft(chunk.cut(size, chunk.size))
            count -= size
        return pieces

    def close(self) -> None:
        self._chunks.close()


def _bytes_in(chunk: Chunk) -> int:
    return sum(map(estimated_bytes, chunk.columns))


def threads_for_each(threads: int, streams: int) -> int:
    """Every stream with threads reads ahead, so many streams get fewer."""
    if streams > _MOST_STREAMS_WITH_THREADS:
        return 1
    return min(threads, max(2, 4 * threads // max(1, streams)))
