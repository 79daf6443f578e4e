"""A field that is a Sparse."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from snapshot_io._base.errors import TypeMismatch
from snapshot_io._columns import dtypes
from snapshot_io._columns.coercion import to_array
from snapshot_io._columns.columns import (
    Column,
    Shape,
    TensorSpec,
    as_varlen,
    densified,
    flat_values,
    set_shape_and_dtype,
    shape_fits,
    shape_fitting,
    with_values,
)
from snapshot_io._columns.containers import Padding, Sparse, VarLen, in_dtype
from snapshot_io._columns.dtypes import INT64, Array, DType, describe
from snapshot_io._columns.foreign import as_sparse
from snapshot_io._schema.collectors import wrong_shape
from snapshot_io._schema.field_type import Collecting, Collector, FieldType, register
from snapshot_io._schema.kinds.base import PartsCollector, ShapedType
from snapshot_io._schema.kinds.tensor import preview_array
from snapshot_io._schema.statistics import ValueStatistics


@dataclass(frozen=True, init=False)
class SparseSpec:
    """The spec of a field that is a Sparse.

    Args:
        shape: The dense shape, with None for each dimension that varies.
        dtype: That of the values.

    Raises:
        UnsupportedError: The dtype can't be stored.

    Example:
        >>> sio.write("a.snap", [sio.Sparse([[0, 1]], [0.5], [2, 2])]).spec
        SparseSpec((2, 2), 'float64')
    """

    shape: Shape
    dtype: DType

    def __init__(self, shape: Iterable[int | None] | None, dtype: Any) -> None:
        set_shape_and_dtype(self, shape, dtype)

    def __repr__(self) -> str:
        return f"SparseSpec({self.shape}, {dtypes.name_of(self.dtype)!r})"


@register
class SparseType(ShapedType):
    """The type of a Sparse field."""

    kind = "sparse"
    spec_class = SparseSpec
    values_column = 1
    spec: SparseSpec

    def column_specs(self) -> list[TensorSpec]:
        rank = None if self.spec.shape is None else len(self.spec.shape)
        return [TensorSpec((None, rank), INT64), TensorSpec((None,), self.spec.dtype), TensorSpec((rank,), INT64)]

    def column_names(self) -> list[str]:
        return ["indices", "values", "dense_shape"]

    @classmethod
    def infer(cls, value: Any) -> FieldType | None:
        if (value := as_sparse(value)) is None:
            return None
        values, dtype = to_array(value.values)
        spec = SparseSpec(value.dense_shape.tolist(), dtype)
        # Its constructor has made an empty list float64.
        return cls(spec, seen=ValueStatistics.about_to_see(values, dtype, is_guess=dtype == np.float64))

    def collector(self, collecting: Collecting) -> Collector:
        return PartsCollector(self, self._checked_parts, collecting)

    def _checked_parts(self, given: Any) -> list[Array]:
        if (value := as_sparse(given)) is None:
            raise TypeMismatch(f"expected a Sparse, got {describe(given)}")
        arrays = [value.indices, value.values, value.dense_shape]
        try:
            # Its arrays may have changed since it was made.
            Sparse(*arrays)
        except ValueError as error:
            raise TypeMismatch(str(error)) from None
        shape = tuple(value.dense_shape.tolist())
        if not shape_fits(shape, self.admitted_shape):
            raise wrong_shape(self.admitted_shape, shape)
        return arrays

    def observed_shape(self, columns: Sequence[Column]) -> Shape:
        dense_shapes = densified(columns[2])
        return None if isinstance(dense_shapes, VarLen) else shape_fitting(dense_shapes)

    def placeholder(self) -> list[Column]:
        shape = (0,) if self.spec.shape is None else self.spec.shape
        dense_shape = np.array([[size or 0 for size in shape]], INT64)
        return [np.zeros((1, 0, dense_shape.shape[1]), INT64), super().placeholder()[1], dense_shape]

    def element(self, arrays: Sequence[Any]) -> Sparse:
        try:
            return Sparse(*arrays)
        except ValueError as error:
            raise self._inconsistent(error) from None

    def to_list(self, value: Any) -> Any:
        return value.to_dense().tolist()

    def to_padded(self, columns: Sequence[Column], fill: Any, padding: Padding, dtype: Any) -> Array:
        indices, values, shapes = columns
        items = in_dtype(flat_values(values), dtype)
        cast = self.elements([indices, with_values(values, items), shapes], len(indices))
        return padding.arrays([value.to_dense(fill) for value in cast], fill, items)

    def mask(self, columns: Sequence[Column], padding: Padding) -> Array:
        shapes = as_varlen(columns[2])
        if len(shapes) and not np.diff(shapes.offsets).all():
            return padding.dense_mask([len(shapes)])
        return padding.mask(shapes.values[shapes.offsets[:-1]])

    def plain(self, value: Any) -> Any:
        return {"indices": value.indices, "values": value.values, "dense_shape": value.dense_shape}

    def preview(self, value: Any) -> str:
        return f"sparse{value.dense_shape.tolist()} {preview_array(value.values)}"
