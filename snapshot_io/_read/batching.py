"""Batches that are cut and joined from chunks: of given sizes, or small enough once their gaps are filled."""

from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from typing import Any

from snapshot_io._base.allocator import RECYCLER
from snapshot_io._base.limits import GIB, MIB
from snapshot_io._base.profiling import timed
from snapshot_io._columns.columns import Chunk, TensorSpec, concatenate, densified, fixed_bytes
from snapshot_io._schema.field_type import FieldType

_MOST_GAP_BYTES = 8 * MIB


class Joiner:
    """A buffer that joins chunks into one of up to `size` elements.

    Columns of fixed shape are copied as they come, while they are still cached.
    """

    def __init__(self, size: int, specs: Sequence[TensorSpec]) -> None:
        self.filled = 0
        self.size = size
        self._specs = specs
        self._columns: list[Any] = []

    @timed("decode")
    def add(self, chunk: Chunk) -> None:
        if chunk.size == self.size:
            self.filled, self._columns = chunk.size, list(chunk.columns)
            return
        if not self.filled:
            self._columns = [self._room_for(spec) for spec in self._specs]
        for target, column in zip(self._columns, chunk.columns, strict=True):
            if isinstance(target, list):
                target.append(column)
            else:
                target[self.filled : self.filled + chunk.size] = densified(column)
        self.filled += chunk.size

    def _room_for(self, spec: TensorSpec) -> Any:
        # A size that is meant as "everything" must not be allocated.
        if 0 < self.size * (fixed_bytes(spec) or 0) <= GIB // 4:
            shape: Any = spec.shape
            return RECYCLER.empty((self.size, *shape), spec.dtype)
        return []

    @timed("decode")
    def finish(self) -> Chunk:
        count, columns = self.filled, self._columns
        self.filled, self._columns = 0, []
        return Chunk(count, [concatenate(c) if isinstance(c, list) else c[:count] for c in columns])


def in_batches(
    chunks: Generator[Chunk, None, None], sizes: Iterator[int], specs: Sequence[TensorSpec], drop_remainder: bool
) -> Generator[Chunk, None, None]:
    """Batches of the sizes, none of which is 0. The last may be short, if the chunks run out."""
    partial: Joiner | None = None
    with closing(chunks):
        for chunk in chunks:
            start = 0
            while start < chunk.size:
                size = partial.size - partial.filled if partial else next(sizes)
                stop = min(start + size, chunk.size)
                if partial is None and stop - start == size:
                    yield chunk.cut(start, stop)
                else:
                    partial = partial or Joiner(size, specs)
                    partial.add(chunk.cut(start, stop))
                    if stop - start == size:
                        yield partial.finish()
                        partial = None
                start = stop
    if partial and not drop_remainder:
        yield partial.finish()


def has_large_gaps(root: FieldType, chunk: Chunk) -> bool:
    """Whether its batch would be far larger than it is, since a batch has zeros for each array that is missing."""
    return root.gap_bytes(chunk.columns) > _MOST_GAP_BYTES


def without_large_gaps(root: FieldType, chunk: Chunk) -> Iterator[Chunk]:
    """The chunk in pieces that make batches of bounded size."""
    count = min(chunk.size, root.gap_bytes(chunk.columns) // _MOST_GAP_BYTES + 1)
    if count <= 1:
        yield chunk
        return
    for number in range(count):
        yield from without_large_gaps(root, chunk.cut(number * chunk.size // count, (number + 1) * chunk.size // count))
