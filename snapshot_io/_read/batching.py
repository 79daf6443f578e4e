"""Batches that are cut and joined from chunks: of one size, or small enough once their gaps are filled."""

from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from typing import Any

from snapshot_io._base.allocator import RECYCLER
from snapshot_io._base.limits import GIB, MIB
from snapshot_io._base.profiling import timed
from snapshot_io._columns.columns import Chunk, Column, TensorSpec, concatenate, densified, fixed_bytes
from snapshot_io._schema.field_type import FieldType
from snapshot_io._schema.kinds.base import WrapperType
from snapshot_io._schema.kinds.nullable import NullableType
from snapshot_io._schema.kinds.record import RecordType

_MOST_GAP_BYTES = 8 * MIB
_SMALL_GAP_BYTES = 64  # Not much more than a gap takes in a chunk, so such fields aren't worth counting.


class Joiner:
    """A buffer that joins chunks into one of up to `size` elements.

    Columns of fixed shape are copied as they come, while they are still cached.
    """

    def __init__(self, size: int, specs: Sequence[TensorSpec]) -> None:
        self.filled = 0
        self._size = size
        self._specs = specs
        self._columns: list[Any] = []

    @timed("decode")
    def add(self, chunk: Chunk) -> None:
        if chunk.size == self._size:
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
        if 0 < self._size * (fixed_bytes(spec) or 0) <= GIB // 4:
            shape: Any = spec.shape
            return RECYCLER.empty((self._size, *shape), spec.dtype)
        return []

    @timed("decode")
    def finish(self) -> Chunk:
        count, columns = self.filled, self._columns
        self.filled, self._columns = 0, []
        return Chunk(count, [concatenate(c) if isinstance(c, list) else c[:count] for c in columns])


def in_batches(
    chunks: Generator[Chunk, None, None], size: int, specs: Sequence[TensorSpec], drop_remainder: bool
) -> Generator[Chunk, None, None]:
    partial = Joiner(size, specs)
    with closing(chunks):
        for chunk in chunks:
            start = 0
            if partial.filled:
                start = min(size - partial.filled, chunk.size)
                partial.add(chunk.cut(0, start))
                if partial.filled == size:
                    yield partial.finish()
            while chunk.size - start >= size:
                yield chunk.cut(start, start + size)
                start += size
            if start < chunk.size:
                partial.add(chunk.cut(start, chunk.size))
    if partial.filled and not drop_remainder:
        yield partial.finish()


def has_large_gaps(root: FieldType, chunk: Chunk) -> bool:
    """Whether its batch would be far larger than it is, since a batch has zeros for each array that is missing."""
    return _gap_bytes(root, chunk.columns) > _MOST_GAP_BYTES


def without_large_gaps(root: FieldType, chunk: Chunk) -> Iterator[Chunk]:
    """The chunk in pieces that make batches of bounded size."""
    count = min(chunk.size, _gap_bytes(root, chunk.columns) // _MOST_GAP_BYTES + 1)
    if count <= 1:
        yield chunk
        return
    for number in range(count):
        yield from without_large_gaps(root, chunk.cut(number * chunk.size // count, (number + 1) * chunk.size // count))


def may_have_large_gaps(field: FieldType) -> bool:
    if isinstance(field, RecordType):
        return any(map(may_have_large_gaps, field.fields))
    return isinstance(field, WrapperType) and (
        _filler_bytes(field) > _SMALL_GAP_BYTES or may_have_large_gaps(field.inner)
    )


def _gap_bytes(field: FieldType, columns: Sequence[Column]) -> int:
    if not may_have_large_gaps(field):
        return 0
    if isinstance(field, RecordType):
        return sum(_gap_bytes(member, own) for member, own in field.by_field(columns))
    assert isinstance(field, WrapperType)
    own, inner, count = field.unwrapped(columns)
    gaps = len(own) - count if isinstance(field, NullableType) else 0
    return gaps * _filler_bytes(field) + _gap_bytes(field.inner, inner)


def _filler_bytes(field: FieldType) -> int:
    if isinstance(field, NullableType):
        return _filler_bytes(field.inner)
    if isinstance(field, RecordType):
        return sum(map(_filler_bytes, field.fields))
    return sum(fixed_bytes(column) or 0 for column in field.columns)
