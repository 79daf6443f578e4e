"""What one field of an element holds. Each kind of field is stored as one or more plain array columns."""

import dataclasses
import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from snapshot_io._arguments import integer
from snapshot_io._errors import UnsupportedError
from snapshot_io._limits import MAX_RANK
from snapshot_io._values import dtypes
from snapshot_io._values.dtypes import INT64, DType

Shape: TypeAlias = tuple[int | None, ...] | None


def _set_shape_and_dtype(spec: Any, shape: Iterable[int | None] | None, dtype: Any) -> None:
    if shape is not None:
        if not isinstance(shape, Iterable):
            raise TypeError(f"shape must be a sequence such as (3,) or (None, 3), not {shape!r}")
        shape = tuple(None if n is None else integer("a dimension (None if it varies)", n, 0, 2**62) for n in shape)
        if len(shape) > MAX_RANK:
            raise UnsupportedError(f"A rank of {len(shape)} is over the limit of {MAX_RANK}. Reshape the array")
    object.__setattr__(spec, "shape", shape)
    object.__setattr__(spec, "dtype", dtypes.normalize(dtype))


@dataclass(frozen=True, init=False)
class TensorSpec:
    """An array. A dimension of None varies between elements; with a shape of None the rank does too."""

    shape: Shape
    dtype: DType

    def __init__(self, shape: Iterable[int | None] | None, dtype: Any) -> None:
        _set_shape_and_dtype(self, shape, dtype)

    def __repr__(self) -> str:
        return f"TensorSpec({self.shape}, {dtypes.name_of(self.dtype)!r})"


@dataclass(frozen=True, init=False)
class RaggedSpec:
    """A Ragged with `ragged_rank` levels of row splits, by default one for every axis after the first."""

    shape: Shape
    dtype: DType
    ragged_rank: int
    row_splits_dtype: DType

    def __init__(
        self,
        shape: Iterable[int | None] | None,
        dtype: Any,
        ragged_rank: int | None = None,
        row_splits_dtype: Any = np.int64,
    ) -> None:
        _set_shape_and_dtype(self, shape, dtype)
        most = MAX_RANK if self.shape is None else len(self.shape) - 1
        if ragged_rank is None and self.shape is not None:
            ragged_rank = most
        object.__setattr__(self, "ragged_rank", integer("ragged_rank", ragged_rank, 1, most))
        object.__setattr__(self, "row_splits_dtype", dtypes.normalize(row_splits_dtype))
        if self.row_splits_dtype not in (np.int32, np.int64):
            raise ValueError(f"row_splits_dtype must be int32 or int64, not {self.row_splits_dtype}")

    def __repr__(self) -> str:
        splits = "" if self.row_splits_dtype == INT64 else ", 'int32'"
        return f"RaggedSpec({self.shape}, {dtypes.name_of(self.dtype)!r}, {self.ragged_rank}{splits})"


@dataclass(frozen=True, init=False)
class SparseSpec:
    """A Sparse whose dense shape is `shape`."""

    shape: Shape
    dtype: DType

    def __init__(self, shape: Iterable[int | None] | None, dtype: Any) -> None:
        _set_shape_and_dtype(self, shape, dtype)

    def __repr__(self) -> str:
        return f"SparseSpec({self.shape}, {dtypes.name_of(self.dtype)!r})"


@dataclass(frozen=True)
class OpaqueSpec:
    """A field that TensorFlow saved and that can't be decoded, such as a nested dataset."""

    kind: str
    components: int = dataclasses.field(default=1, repr=False)


ValueSpec: TypeAlias = TensorSpec | RaggedSpec | SparseSpec
LeafSpec: TypeAlias = ValueSpec | OpaqueSpec


def column_specs(spec: LeafSpec) -> list[TensorSpec]:
    """The arrays that make up a field: row splits and then values, or indices, values and dense shape."""
    if isinstance(spec, TensorSpec):
        return [spec]
    if isinstance(spec, RaggedSpec):
        values = None if spec.shape is None else (None, *spec.shape[spec.ragged_rank + 1 :])
        return [TensorSpec((None,), spec.row_splits_dtype)] * spec.ragged_rank + [TensorSpec(values, spec.dtype)]
    if isinstance(spec, SparseSpec):
        rank = None if spec.shape is None else len(spec.shape)
        return [TensorSpec((None, rank), INT64), TensorSpec((None,), spec.dtype), TensorSpec((rank,), INT64)]
    return []


def is_fixed(shape: Shape) -> bool:
    return shape is not None and None not in shape


def fixed_bytes(spec: TensorSpec) -> int | None:
    """The size of every array of this spec, if that is one size."""
    shape: Any = spec.shape
    return math.prod(shape) * spec.dtype.itemsize if is_fixed(shape) and not dtypes.is_string(spec.dtype) else None


def shape_fits(shape: tuple[int | None, ...], expected: Shape) -> bool:
    if expected is None or shape == expected:
        return True
    return len(shape) == len(expected) and all(e is None or e == n for n, e in zip(shape, expected, strict=True))


def common_shape(a: Shape, b: Shape) -> Shape:
    if a is None or b is None or len(a) != len(b):
        return None
    return tuple(m if m == n else None for m, n in zip(a, b, strict=True))


def with_shape(spec: ValueSpec, shape: Shape) -> ValueSpec:
    return spec if shape == spec.shape else dataclasses.replace(spec, shape=shape)


def with_free_dimensions(spec: ValueSpec) -> ValueSpec:
    """The spec of the same rank in which every dimension may vary."""
    return with_shape(spec, None if spec.shape is None else (None,) * len(spec.shape))
