"""A field that is one array, one number or one string."""

from collections.abc import Hashable, Iterable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from snapshot_io._base.caches import cached_property
from snapshot_io._base.errors import TypeMismatch
from snapshot_io._columns import dtypes
from snapshot_io._columns.coercion import is_zoned, to_array
from snapshot_io._columns.columns import (
    Column,
    JoinedStrings,
    Shape,
    TensorSpec,
    as_varlen,
    common_shape_of,
    densified,
    flat_values,
    is_fixed,
    object_array,
    shape_fits,
    with_objects,
    with_values,
    zero_column,
)
from snapshot_io._columns.containers import VarLen
from snapshot_io._columns.dtypes import BYTES, INT64, DType, describe
from snapshot_io._schema.collectors import ArrayCollector, array_collector, converter, wrong_shape
from snapshot_io._schema.field_type import Adder, Collecting, Collector, FieldType, Typed, register
from snapshot_io._schema.kinds.base import ShapedType
from snapshot_io._schema.kinds.empty import UNKNOWN
from snapshot_io._schema.statistics import ShapeStatistics, ValueStatistics

PREVIEW_VALUES = 12
_PREVIEW_CHARACTERS = 100


@register
class TensorType(ShapedType):
    """The type of a field that is one array, one number or one string."""

    kind = "tensor"
    spec_class = TensorSpec
    values_column = 0
    takes_boxes = True
    spec: TensorSpec

    def __init__(
        self,
        spec: TensorSpec,
        is_declared: bool = False,
        seen: ValueStatistics | None = None,
        shapes: ShapeStatistics | None = None,
    ) -> None:
        super().__init__(spec, is_declared, seen)
        self.shapes = shapes or ShapeStatistics.within(spec.shape)
        self._box = dtypes.BOXES.get(spec.dtype)
        self.is_its_column = self._box is None and not self.shapes.hides_empty_vectors
        self.fits_json = self.is_blank or spec.dtype.kind in "biufU"
        self.num_axes = len(spec.shape or ())

    def __str__(self) -> str:
        if self.spec.shape == ():
            return str(self.seen)
        return "an empty list" if self.is_blank else f"an array of {self.seen} with the shape {self.spec.shape}"

    @classmethod
    def having(cls, shapes: ShapeStatistics, seen: ValueStatistics, is_declared: bool = False) -> "TensorType":
        return cls(TensorSpec(shapes.shape, seen.dtype), is_declared, seen, shapes)

    def _having(self, shapes: ShapeStatistics, seen: ValueStatistics) -> "TensorType":
        return self if (shapes, seen) == (self.shapes, self.seen) else self.having(shapes, seen, self.is_declared)

    def with_facts(self, shape: Shape, seen: ValueStatistics) -> "TensorType":
        if shape == self.spec.shape:
            return self._having(self.shapes, seen)
        return self._having(ShapeStatistics(ShapeStatistics.within(shape).by_rank, self.shapes.has_empty_vector), seen)

    def item_type(self) -> FieldType | None:
        if () in self.shapes.by_rank:
            return None
        shapes = self.shapes.of_items(may_be_scalars=not self.is_blank)
        return self.having(shapes, self.seen) if shapes.by_rank or shapes.has_empty_vector else UNKNOWN

    def column_specs(self) -> list[TensorSpec]:
        if self.is_its_column:
            return [self.spec]
        shape = None if self.shapes.hides_empty_vectors else self.spec.shape
        return [TensorSpec(shape, BYTES if self._box else self.spec.dtype)]

    @cached_property
    def signature(self) -> Hashable:
        shape = self.columns[0].shape
        return self.kind, shape and len(shape), self.spec.dtype

    def placeholder(self) -> list[Column]:
        (column,) = self.columns
        return [zero_column(TensorSpec((0,) if self.spec.shape is None else self.spec.shape, column.dtype))]

    @classmethod
    def infer(cls, value: Any, dtype: "DType | None" = None) -> "TensorType":
        array, dtype = to_array(value, dtype)
        seen = ValueStatistics.about_to_see(array, dtype, is_guess=_says_no_dtype(value))
        return cls.having(ShapeStatistics.of([array.shape]), seen)

    @classmethod
    def infer_from_batch(cls, rows: Column) -> "TensorType":
        values = flat_values(rows)
        values, dtype = (values, values.spec_dtype) if isinstance(values, JoinedStrings) else to_array(values)
        seen = ValueStatistics.about_to_see(values, dtype, is_guess=_says_no_dtype(values))
        return cls.having(ShapeStatistics(()).observing(rows), seen)

    def collector(self, collecting: Collecting) -> Collector:
        spec = TensorSpec(self.admitted_shape, self.spec.dtype)
        arrays = array_collector(spec, collecting, self._inferred, keeps_empties=not self.is_declared)
        if self.is_blank:
            return _Empties(self, arrays)
        return _Datetimes(self, arrays) if spec.dtype.kind == "M" else _Tensors(self, arrays)

    @property
    def _inferred(self) -> ValueStatistics | None:
        return None if self.is_declared else self.seen

    def collect(self, rows: Column, collecting: Collecting) -> Typed:
        """A checked copy of a column that isn't empty. Raises TypeMismatch."""
        if not self._box:
            with suppress(TypeMismatch):  # A collector takes more, such as empty vectors.
                column = self._whole_column(rows, collecting)
                return Typed(self.observing([column]), [column])
        collector = self.collector(collecting)
        add = collector.adder()
        for row in with_objects(rows):
            add(row)
        return collector.drain()

    def _whole_column(self, rows: Column, collecting: Collecting) -> Column:
        expected, shape = self.admitted_shape, common_shape_of(rows)
        if expected is not None and (shape is None or not shape_fits(shape, expected)):
            raise wrong_shape(expected, shape)
        if self.is_blank:
            raise TypeMismatch("only a collector takes empty values")
        if isinstance(strings := flat_values(rows), JoinedStrings) and strings.spec_dtype == self.spec.dtype:
            return rows
        rows = with_objects(rows)
        convert = converter(self.spec.dtype, self._inferred, collecting)
        if not isinstance(rows, VarLen):
            return np.array(convert(rows), order="C")
        column = VarLen(np.array(convert(rows.values)), np.array(rows.shapes, INT64))
        if column.values.shape != (column.offsets[-1],):
            raise TypeMismatch("the VarLen's values don't match its shapes")
        return column

    def observed_shape(self, columns: Sequence[Column]) -> Shape:
        return common_shape_of(columns[0])

    def observing(self, columns: Sequence[Column]) -> "TensorType":
        shapes = self.shapes if self.is_declared else self.shapes.observing(columns[0])
        return self._having(shapes, self.seen.observing(flat_values(columns[0])))

    def joined(self, other: "TensorType") -> FieldType | None:
        seen = self.seen.joined(other.seen)
        return None if seen is None else self._having(self.shapes.joined(other.shapes), seen)

    def element(self, arrays: Sequence[Any]) -> Any:
        (value,) = arrays
        if self.is_its_column:
            return value
        if not isinstance(value, np.ndarray):
            value = object_array([value]).reshape(())
        return next(iter(self._as_read(value[None])))

    def elements(self, columns: Sequence[Column], count: int) -> Iterable[Any]:
        column = self._as_read(columns[0])
        if isinstance(column, VarLen) or column.ndim > 1:
            return column
        # These give the same items as the array's own iterator, which is slower.
        return column.tolist() if column.dtype.hasobject else column.flat

    def batch(self, columns: Sequence[Column]) -> Any:
        column, shape = self._as_read(columns[0]), self.spec.shape
        if not is_fixed(shape):
            return as_varlen(column)
        return densified(column) if len(column) else flat_values(column).reshape(0, *shape)  # type: ignore[misc]

    def _as_read(self, column: Column) -> Column:
        if self.is_its_column:
            return column
        if self._box is not None:
            try:
                column = with_values(column, object_array(list(map(self._box.from_bytes, flat_values(column)))))
            except ValueError as error:
                raise self._inconsistent(error) from None
        return self._with_all_axes(as_varlen(column)) if self.shapes.hides_empty_vectors else column

    def _with_all_axes(self, column: VarLen) -> VarLen:
        expected: Any = self.spec.shape
        shapes = np.full((len(column), max(len(expected), column.shapes.shape[1])), -1, INT64)
        shapes[:, : column.shapes.shape[1]] = column.shapes
        is_empty_vector = (shapes[:, 0] == 0) & (shapes[:, 1] < 0)
        shapes[is_empty_vector, : len(expected)] = [size or 0 for size in expected]
        column = VarLen(column.values, shapes, column.offsets)
        if len(column) and not shape_fits(common_shape_of(column) or (), expected):
            raise self._inconsistent(ValueError("an array has another shape"))
        return VarLen(column.values, shapes[:, : len(expected)], column.offsets)

    def to_json(self) -> dict[str, Any]:
        return super().to_json() | self.shapes.to_json()

    @classmethod
    def from_json(cls, stored: dict[str, Any], is_declared: bool) -> FieldType:
        spec = cls.spec_from_json(stored)
        seen = ValueStatistics.from_json(stored, spec.dtype)
        if seen.has_unobserved and not is_declared and 0 in (spec.shape or ()):
            seen = ValueStatistics.blank(spec.dtype)
        return cls(spec, is_declared, seen, ShapeStatistics.from_json(stored, spec.shape))

    def plain(self, value: Any) -> Any:
        return np.asarray(value, object).astype(str).tolist() if self._box else value

    def preview(self, value: Any) -> str:
        return preview_array(value, dtypes.name_of(self.spec.dtype) if self._box else "strings")


def _says_no_dtype(value: Any) -> bool:
    """Whether a value is made of empty Python lists, for which numpy's float64 is only a guess."""
    if isinstance(value, np.ndarray):
        return not value.size and value.dtype == object
    return isinstance(value, list) and all(isinstance(item, list) and _says_no_dtype(item) for item in value)


class _Tensors(Collector):
    """The collector of a tensor field."""

    def __init__(self, field: TensorType, arrays: ArrayCollector) -> None:
        self._field = field
        self._arrays = arrays
        if type(self) is _Tensors:
            # This saves a call for every value.
            self.add = arrays.add  # type: ignore[method-assign]

    def add(self, value: Any) -> int:
        return self._arrays.add(value)

    def adder(self) -> Adder:
        return self._arrays.adder() if type(self) is _Tensors else self.add

    def truncate(self, count: int) -> None:
        self._arrays.truncate(count)

    def drain(self) -> Typed:
        columns = [self._arrays.drain()]
        return Typed(self._field.observing(columns), columns)


class _Empties(_Tensors):
    """The collector of a field that has had only empty arrays, so that its dtype is not decided."""

    def add(self, value: Any) -> int:
        field, (array, dtype) = self._field, to_array(value)
        field.check_blank(array, dtype, _says_no_dtype(value))
        return self._arrays.add(np.empty(array.shape, dtypes.in_memory(field.spec.dtype)))


class _Datetimes(_Tensors):
    """The collector of a field of times.

    A time with a zone is stored as its UTC instant, which must not be mixed up with someone's local time.
    """

    def __init__(self, field: TensorType, arrays: ArrayCollector) -> None:
        super().__init__(field, arrays)
        self._zones: list[bool | None] = []  # For each value: what it and those before it have shown.

    def _zone_so_far(self) -> bool | None:
        return self._zones[-1] if self._zones else self._field.seen.is_zoned

    def add(self, value: Any) -> int:
        size = self._arrays.add(value)
        before, own = self._zone_so_far(), is_zoned(value)
        if {before, own} == {True, False}:
            raise TypeMismatch(
                f"expected a time {'with a' if before else 'with no'} time zone, like those before it, got "
                f"{describe(value)}. Give all of them a zone, or none"
            )
        self._zones.append(before if own is None else own)
        return size

    def truncate(self, count: int) -> None:
        super().truncate(count)
        del self._zones[count:]

    def drain(self) -> Typed:
        self._field = self._field.with_seen(self._field.seen.with_zone(self._zone_so_far()))
        self._zones = []
        return super().drain()


def preview_array(value: Any, objects: str = "strings") -> str:
    if not isinstance(value, np.ndarray):
        return repr(value[:_PREVIEW_CHARACTERS]) if isinstance(value, str | bytes) else str(value)
    items = ", ".join(map(preview_array, value.reshape(-1)[:PREVIEW_VALUES]))
    more = ", ..." if value.size > PREVIEW_VALUES else ""
    dtype = objects if value.dtype == object else value.dtype
    return f"{dtype}{list(value.shape)} [{items}{more}]"
