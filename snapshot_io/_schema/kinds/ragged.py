"""A field that is a Ragged."""

import dataclasses
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from snapshot_io._base.arguments import integer
from snapshot_io._base.errors import TypeMismatch
from snapshot_io._base.limits import MAX_RANK
from snapshot_io._columns import dtypes
from snapshot_io._columns.batches import ListBatch
from snapshot_io._columns.coercion import to_array
from snapshot_io._columns.columns import (
    Column,
    Shape,
    TensorSpec,
    as_varlen,
    common_shape_of,
    flat_values,
    is_fixed,
    set_shape_and_dtype,
    shape_fits,
)
from snapshot_io._columns.containers import Padding, Ragged, VarLen, in_dtype, offsets_of
from snapshot_io._columns.dtypes import INT64, Array, DType, describe
from snapshot_io._columns.foreign import as_ragged
from snapshot_io._schema.collectors import wrong_shape
from snapshot_io._schema.field_type import Collecting, Collector, FieldType, register
from snapshot_io._schema.kinds.base import PartsCollector, ShapedType
from snapshot_io._schema.kinds.tensor import PREVIEW_VALUES
from snapshot_io._schema.statistics import ValueStatistics


@dataclass(frozen=True, init=False)
class RaggedSpec:
    """The spec of a field that is a Ragged.

    Args:
        shape: The dimensions, with None for each that varies.
        dtype: That of the values.
        ragged_rank: The levels of row splits. By default there is one for every axis after the first.
        row_splits_dtype: int64 or int32.

    Raises:
        ValueError: The shape has too few axes for `ragged_rank`.

    Example:
        >>> sio.write("a.snap", [sio.Ragged([1, 2, 3], [0, 2, 3])]).spec
        RaggedSpec((2, None), 'int64', 1)
    """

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
        set_shape_and_dtype(self, shape, dtype)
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


def _parts(value: Ragged) -> list[Any]:
    """The row splits of each level, outermost first, and then the values."""
    inner = _parts(value.values) if isinstance(value.values, Ragged) else [value.values]
    return [value.row_splits, *inner]


def _from_parts(arrays: Sequence[Any]) -> Any:
    """Raises ValueError if they don't agree."""
    value = arrays[-1]
    for splits in reversed(arrays[:-1]):
        value = Ragged(value, splits)
    return value


@register
class RaggedType(ShapedType):
    """The type of a Ragged field. Its columns are the row splits of each level, and then the values."""

    kind = "ragged"
    spec_class = RaggedSpec
    values_column = -1
    spec: RaggedSpec

    @property
    def inner_shape(self) -> Shape:
        """Of one of the innermost rows' items."""
        return None if self.spec.shape is None else self.spec.shape[self.spec.ragged_rank + 1 :]

    def column_specs(self) -> list[TensorSpec]:
        spec, inner = self.spec, self.inner_shape
        splits = TensorSpec((None,), spec.row_splits_dtype)
        return [splits] * spec.ragged_rank + [TensorSpec(None if inner is None else (None, *inner), spec.dtype)]

    def column_names(self) -> list[str]:
        return [*(f"row_splits_{level}" for level in range(self.spec.ragged_rank)), "values"]

    @classmethod
    def infer(cls, value: Any) -> FieldType | None:
        if type(value) is ListBatch or (value := as_ragged(value)) is None:
            return None
        *splits, values = _parts(value)
        values, dtype = to_array(values)
        shape = (len(value), *[None] * len(splits), *values.shape[1:])
        spec = RaggedSpec(shape, dtype, len(splits), np.result_type(*splits))
        # Its constructor has made an empty list float64.
        return cls(spec, seen=ValueStatistics.about_to_see(values, dtype, is_guess=dtype == np.float64))

    def collector(self, collecting: Collecting) -> Collector:
        return PartsCollector(self, self._checked_parts, collecting)

    def _checked_parts(self, given: Any) -> list[Array]:
        if type(given) is ListBatch or (value := as_ragged(given)) is None:
            raise TypeMismatch(f"expected a Ragged, got {describe(given)}")
        *splits, values = arrays = _parts(value)
        if len(splits) != self.spec.ragged_rank:
            raise TypeMismatch(f"expected {self.spec}, got a Ragged with {len(splits)} levels of row splits")
        try:
            # Its arrays may have changed since it was made.
            _from_parts(arrays)
        except ValueError as error:
            raise TypeMismatch(str(error)) from None
        expected = self.admitted_shape
        if expected is not None:
            # A ragged axis has the spec's size if all its rows do.
            pairs = zip(expected[1:], splits, strict=False)
            sizes = [size if size is not None and (np.diff(level) == size).all() else None for size, level in pairs]
            shape = (len(value), *sizes, *values.shape[1:])
            if not shape_fits(shape, expected):
                raise wrong_shape(expected, shape)
        return arrays

    def observed_shape(self, columns: Sequence[Column]) -> Shape:
        values_shape = common_shape_of(columns[-1])
        if values_shape is None:
            return None
        (num_splits,) = common_shape_of(columns[0]) or (None,)
        num_rows = num_splits - 1 if num_splits else None
        return (num_rows, *[None] * self.spec.ragged_rank, *values_shape[1:])

    def joined(self, other: "RaggedType") -> FieldType | None:
        if self.spec.ragged_rank != other.spec.ragged_rank:
            return None
        wider = self
        if self.spec.row_splits_dtype != other.spec.row_splits_dtype:
            wider = RaggedType(dataclasses.replace(self.spec, row_splits_dtype=INT64), self.is_declared, self.seen)
        return ShapedType.joined(wider, other)

    def placeholder(self) -> list[Column]:
        *splits, values = super().placeholder()
        return [*(np.zeros((1, 1), self.spec.row_splits_dtype) for _ in splits), values]

    def element(self, arrays: Sequence[Any]) -> Any:
        try:
            return _from_parts(arrays)
        except ValueError as error:
            raise self._inconsistent(error) from None

    def batch(self, columns: Sequence[Column]) -> Any:
        """A Ragged with one more level, if the innermost items have one shape."""
        inner: Any = self.inner_shape
        if not is_fixed(inner):
            return super().batch(columns)
        *levels, values = map(as_varlen, columns)
        rows_per_element = np.diff(levels[0].offsets) - 1
        splits = [offsets_of(rows_per_element), *map(offsets_of, map(row_lengths, levels))]
        if max(level[-1] for level in splits) <= np.iinfo(self.spec.row_splits_dtype).max:
            splits = [level.astype(self.spec.row_splits_dtype, copy=False) for level in splits]
        return self.element([*splits, values.values.reshape(int(values.shapes[:, 0].sum()), *inner)])

    def to_list(self, value: Any) -> Any:
        return value.to_list()

    def to_padded(self, columns: Sequence[Column], fill: Any, padding: Padding, dtype: Any) -> Array:
        arrays = [value.to_padded(fill, dtype=dtype) for value in self.elements(columns, len(columns[0]))]
        return padding.arrays(arrays, fill, in_dtype(flat_values(columns[-1])[:1], dtype))

    def mask(self, columns: Sequence[Column], padding: Padding) -> Array:
        return padding.mask(np.diff(as_varlen(columns[0]).offsets) - 1)

    def to_json(self) -> dict[str, Any]:
        spec = self.spec
        return super().to_json() | {"ragged_rank": spec.ragged_rank, "row_splits_dtype": spec.row_splits_dtype.name}

    @classmethod
    def spec_from_json(cls, stored: dict[str, Any]) -> RaggedSpec:
        dtype, splits_dtype = dtypes.from_name(stored["dtype"]), dtypes.from_name(stored["row_splits_dtype"])
        return RaggedSpec(stored["shape"], dtype, stored["ragged_rank"], splits_dtype)

    def plain(self, value: Any) -> Any:
        return [self.plain(row) for row in value] if isinstance(value, Ragged) else value

    def preview(self, value: Any) -> str:
        return f"ragged[{len(value)}] {value[:PREVIEW_VALUES].to_list()}"


def row_lengths(level: VarLen) -> Array:
    """The lengths of all the rows in a column of row splits."""
    # The difference across two elements' splits is no row's length.
    return np.delete(np.diff(level.values), level.offsets[1:-1] - 1)


def splits_of_each(offsets: Array, bounds: Array) -> VarLen:
    """The column of row splits that has `offsets` from each of `bounds` up to and with the next, counted from 0."""
    counts = np.diff(bounds) + 1
    positions = np.arange(counts.sum()) - np.repeat(np.arange(len(counts)), counts)
    return VarLen(offsets[positions] - np.repeat(offsets[bounds[:-1]], counts), counts[:, None])
