"""Between a field's value, such as a Ragged, and the plain arrays and columns that store it."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from snapshot_io._errors import CorruptSnapshotError
from snapshot_io._values.columns import Column, as_varlen, common_shape_of, densified, flat_values
from snapshot_io._values.containers import Ragged, Sparse, VarLen, offsets_of, pad_arrays
from snapshot_io._values.dtypes import Array
from snapshot_io._values.specs import RaggedSpec, Shape, SparseSpec, TensorSpec, ValueSpec, is_fixed


class CompositeBatch:
    """A batch of Sparse values, or of Ragged ones whose inner dimensions vary."""

    def __init__(self, spec: ValueSpec, columns: Sequence[Column]) -> None:
        self._spec = spec
        self._columns = columns

    def __len__(self) -> int:
        return len(self._columns[0])

    def __getitem__(self, index: Any) -> Any:
        arrays = [column[index] for column in self._columns]
        return CompositeBatch(self._spec, arrays) if isinstance(index, slice) else compose(self._spec, arrays)

    def __iter__(self) -> Iterator[Any]:
        return iter(each_value(self._spec, self._columns))

    def __repr__(self) -> str:
        return f"<CompositeBatch of {len(self)} x {self._spec}>"

    def to_list(self) -> list[Any]:
        """The values as nested Python lists, sparse ones in full; `list(batch)` gives them as they are."""
        return [item.to_dense().tolist() if isinstance(item, Sparse) else item.to_list() for item in self]

    def to_padded(self, fill: Any = None) -> Array:
        """One array with `fill`, by default zero or the empty string, wherever there is no value."""
        arrays = [item.to_dense(fill) if isinstance(item, Sparse) else item.to_padded(fill) for item in self]
        return pad_arrays(arrays, fill, flat_values(self._columns[1 if isinstance(self._spec, SparseSpec) else -1]))

    to_dense = to_padded


def decompose(value: Ragged | Sparse) -> list[Array]:
    if isinstance(value, Sparse):
        return [value.indices, value.values, value.dense_shape]
    return [value.row_splits, *(decompose(value.values) if isinstance(value.values, Ragged) else [value.values])]


def assemble(sparse: bool, arrays: Sequence[Any]) -> Any:
    """The reverse of `decompose`, with ValueError if the arrays don't agree."""
    if sparse:
        return Sparse(*arrays)
    value = arrays[-1]
    for splits in reversed(arrays[:-1]):
        value = Ragged(value, splits)
    return value


def compose(spec: ValueSpec, stored: Sequence[Any]) -> Any:
    try:
        return assemble(isinstance(spec, SparseSpec), stored)
    except ValueError as error:
        raise CorruptSnapshotError(f"A stored {spec} is inconsistent: {error}. Write the snapshot again.") from None


def shape_of(value: Ragged | Sparse) -> tuple[int | None, ...]:
    if isinstance(value, Sparse):
        return tuple(value.dense_shape.tolist())
    *splits, values = decompose(value)
    return (len(value), *[None] * len(splits), *values.shape[1:])


def each_value(spec: ValueSpec, columns: Sequence[Column]) -> Iterable[Any]:
    if isinstance(spec, TensorSpec):
        return columns[0]
    return (compose(spec, arrays) for arrays in zip(*columns, strict=True))


def as_batch(spec: ValueSpec, columns: Sequence[Column]) -> Any:
    """A field's batch, in the type that its spec decides."""
    if isinstance(spec, TensorSpec):
        return densified(columns[0]) if is_fixed(spec.shape) else as_varlen(columns[0])
    if isinstance(spec, SparseSpec) or spec.shape is None or not is_fixed(spec.shape[spec.ragged_rank + 1 :]):
        return CompositeBatch(spec, columns)
    *levels, values = map(as_varlen, columns)
    inner: Any = spec.shape[spec.ragged_rank + 1 :]
    splits = [offsets_of(np.diff(levels[0].offsets) - 1), *map(_joined_splits, levels)]
    if max(level[-1] for level in splits) <= np.iinfo(spec.row_splits_dtype).max:
        splits = [level.astype(spec.row_splits_dtype, copy=False) for level in splits]
    return compose(spec, [*splits, values.values.reshape(int(values.shapes[:, 0].sum()), *inner)])


def _joined_splits(level: VarLen) -> Array:
    # The difference across two elements' splits is no row's length.
    return offsets_of(np.delete(np.diff(level.values), level.offsets[1:-1] - 1))


def observed_shape(spec: ValueSpec, columns: Sequence[Column]) -> Shape:
    """The narrowest shape that fits a field in some elements."""
    if isinstance(spec, SparseSpec):
        dense_shapes = densified(columns[2])
        if isinstance(dense_shapes, VarLen):
            return None
        return common_shape_of(VarLen(np.empty(0), dense_shapes, offsets=np.empty(0)))
    shape = common_shape_of(columns[-1])
    if not isinstance(spec, RaggedSpec) or shape is None:
        return shape
    (num_splits,) = common_shape_of(columns[0]) or (None,)
    return (num_splits - 1 if num_splits else None, *[None] * spec.ragged_rank, *shape[1:])
