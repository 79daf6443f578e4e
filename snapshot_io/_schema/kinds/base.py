"""The bases of the kinds of field: those with a shape and a dtype, and those that wrap another field."""

import dataclasses
from abc import abstractmethod
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, ClassVar, TypeVar

import numpy as np

from snapshot_io._base.caches import cached_property
from snapshot_io._base.errors import CorruptSnapshotError, TypeMismatch
from snapshot_io._base.limits import MAX_DEPTH
from snapshot_io._columns import dtypes, nests
from snapshot_io._columns.coercion import to_array
from snapshot_io._columns.columns import (
    Column,
    Shape,
    TensorSpec,
    as_varlen,
    cast_column,
    checked_pool,
    common_shape,
    flat_values,
    pool_of,
)
from snapshot_io._columns.containers import offsets_of
from snapshot_io._columns.dtypes import Array, DType, describe
from snapshot_io._schema.collectors import array_collector
from snapshot_io._schema.field_type import Collecting, Collector, FieldType, Typed
from snapshot_io._schema.statistics import ValueStatistics

S = TypeVar("S", bound="ShapedType")
W = TypeVar("W", bound="WrapperType")


class ShapedType(FieldType):
    """The base of the types whose spec has a shape and a dtype."""

    values_column: ClassVar[int]  # The one that has the spec's dtype.
    takes_boxes: ClassVar[bool] = False  # Whether its values may be Decimals or UUIDs.

    def __init__(self, spec: Any, is_declared: bool = False, seen: ValueStatistics | None = None) -> None:
        if spec.dtype in dtypes.BOXES and not self.takes_boxes:
            raise TypeMismatch(
                f"a {self.kind} value can't hold a {dtypes.BOXES[spec.dtype].class_name}. Use lists of them"
            )
        super().__init__(spec, is_declared)
        self.seen = seen or ValueStatistics.unobserved(spec.dtype)
        self.is_blank = self.seen.is_blank

    @abstractmethod
    def observed_shape(self, columns: Sequence[Column]) -> Shape:
        """The narrowest that fits some values, of which there is at least one."""

    def with_facts(self: S, shape: Shape, seen: ValueStatistics) -> S:
        if shape == self.spec.shape and seen == self.seen:
            return self
        return type(self)(dataclasses.replace(self.spec, shape=shape, dtype=seen.dtype), self.is_declared, seen)

    @property
    def admitted_shape(self) -> Shape:
        """What the next value has to fit. The dimensions of an inferred spec may vary."""
        shape: Shape = self.spec.shape
        return shape if self.is_declared or shape is None else (None,) * len(shape)

    def with_free_dimensions(self) -> FieldType:
        return self.with_facts(self.admitted_shape, self.seen)

    def narrowed_to(self, columns: Sequence[Column]) -> FieldType:
        return self.with_facts(self.observed_shape(columns), self.seen)

    def with_shapes_of(self, other: FieldType) -> FieldType:
        return self.with_facts(common_shape(self.spec.shape, other.spec.shape), self.seen)

    def observing(self, columns: Sequence[Column]) -> FieldType:
        if not len(columns[0]):
            return self
        shape = self.spec.shape if self.is_declared else common_shape(self.spec.shape, self.observed_shape(columns))
        return self.with_facts(shape, self.seen.observing(flat_values(columns[self.values_column])))

    def joined(self: S, other: S) -> FieldType | None:
        seen = self.seen.joined(other.seen)
        return None if seen is None else self.with_facts(common_shape(self.spec.shape, other.spec.shape), seen)

    def converted(self: S, source: S, columns: Sequence[Column]) -> list[Column]:
        return [cast_column(column, spec.dtype) for column, spec in zip(columns, self.columns, strict=True)]

    def with_each_seen(self, change: Callable[[ValueStatistics], ValueStatistics]) -> FieldType:
        return self.with_seen(change(self.seen))

    def with_seen(self: S, seen: ValueStatistics) -> S:
        return self.with_facts(self.spec.shape, seen)

    def check_blank(self, array: Array, dtype: DType, is_guess: bool) -> None:
        """For a type whose dtype is not decided. An array that says more is a TypeMismatch, and so makes a new type."""
        if array.size or self.seen.joined(ValueStatistics.blank(dtype, is_guess)) is not self.seen:
            raise TypeMismatch(f"expected something like the earlier empty values, got {describe(array)}")

    def to_json(self) -> dict[str, Any]:
        return {"dtype": dtypes.name_of(self.spec.dtype), "shape": self.spec.shape, **self.seen.to_json()}

    @classmethod
    def spec_from_json(cls, stored: dict[str, Any]) -> Any:
        return cls.spec_class(stored["shape"], dtypes.from_name(stored["dtype"]))

    @classmethod
    def from_json(cls, stored: dict[str, Any], is_declared: bool) -> FieldType:
        spec = cls.spec_from_json(stored)
        return cls(spec, is_declared, ValueStatistics.from_json(stored, spec.dtype))

    def _inconsistent(self, error: ValueError) -> CorruptSnapshotError:
        return CorruptSnapshotError(f"A stored {self.spec} is inconsistent: {error}. Write the snapshot again.")


class PartsCollector(Collector):
    """A collector of values that are several arrays. `parts_of` checks a value, and gives an array for each column."""

    def __init__(self, field: FieldType, parts_of: Callable[[Any], Sequence[Array]], collecting: Collecting) -> None:
        self._field = field
        self._parts_of = parts_of
        admitted = field.with_free_dimensions().columns
        # Row splits widen as values do.
        seens = [None if field.is_declared else ValueStatistics.unobserved(spec.dtype) for spec in admitted]
        if isinstance(field, ShapedType) and not field.is_declared:
            seens[field.values_column] = field.seen
        self._parts = [array_collector(spec, collecting, seen) for spec, seen in zip(admitted, seens, strict=True)]

    def add(self, value: Any) -> int:
        arrays = self._parts_of(value)
        field = self._field
        if field.is_blank and isinstance(field, ShapedType):
            values, dtype = to_array(arrays[field.values_column])
            # The constructors make an empty list float64.
            field.check_blank(values, dtype, is_guess=dtype == np.float64)
        return sum(part.add(array) for part, array in zip(self._parts, arrays, strict=True))

    def truncate(self, count: int) -> None:
        for part in self._parts:
            part.truncate(count)

    def drain(self) -> Typed:
        columns = [part.drain() for part in self._parts]
        return Typed(self._field.observing(columns), columns)


class WrapperType(FieldType):
    """The base of the types that hold any number of values of an inner type.

    The first column says how many. The others are the inner type's pools.
    """

    own_dtype: ClassVar[DType]
    levels: ClassVar[int]  # What it adds to the depth of nesting.
    fits_json = True

    def __init__(self, inner: FieldType, is_declared: bool = False) -> None:
        self.depth = self.levels + inner.depth
        if self.depth > MAX_DEPTH:
            raise nests.too_deep()
        super().__init__(self.spec_class(inner.spec), is_declared)
        self.inner = inner
        self.fields = (inner,)
        self.num_axes = self.levels + inner.num_axes

    @abstractmethod
    def around(self: W, inner: FieldType, is_declared: bool | None = None) -> W:
        """The same wrapper around another type."""

    @abstractmethod
    def counts(self, own: Array) -> Array:
        """The number of inner values for each entry of the first column. Raises CorruptSnapshotError."""

    def declared(self: W, is_declared: bool) -> W:
        return self.around(self.inner.declared(is_declared), is_declared)

    def with_fields(self: W, fields: Sequence[FieldType]) -> W:
        return self.around(fields[0])

    def by_field(self, columns: Sequence[Any]) -> Iterator[tuple[FieldType, Sequence[Any]]]:
        yield self.inner, self.unwrapped(columns)[1]

    def innermost(self) -> FieldType:
        return self.inner.innermost()

    def column_specs(self) -> list[TensorSpec]:
        return [TensorSpec((), self.own_dtype), *self.inner.pools]

    @cached_property
    def signature(self) -> Hashable:
        return self.kind, self.inner.signature

    @cached_property
    def pools(self) -> list[TensorSpec]:
        return [TensorSpec((None,), self.own_dtype), *self.inner.pools]

    def wrapped(self, own: Array, inner: Typed) -> Typed:
        """Our columns, from the first of them and the inner values."""
        columns = inner.field.pooled(inner.columns, offsets_of(self.counts(own)))
        return Typed(self.around(inner.field), [own, *columns])

    def unwrapped(self, columns: Sequence[Any]) -> tuple[Array, list[Column], int]:
        """The first column, and the inner values' columns and number."""
        own = flat_values(columns[0])
        count = int(self.counts(own).sum())
        return own, self.inner_columns(columns, count), count

    def inner_columns(self, columns: Sequence[Any], count: int) -> list[Column]:
        """Only the flat values of the columns count, so one element's arrays do as well."""
        return self.inner.unpooled(map(flat_values, columns[1:]), count)

    def pooled(self, columns: Sequence[Column], offsets: Array) -> list[Column]:
        inner_pools = map(as_varlen, columns[1:])
        regrouped: list[Column] = [pool_of(pool.values, pool.offsets[offsets]) for pool in inner_pools]
        return [pool_of(flat_values(columns[0]), offsets), *regrouped]

    def unpooled(self, flat_pools: Iterator[Array], count: int) -> list[Column]:
        own = checked_pool(next(flat_pools), count)
        inner_columns = self.inner.unpooled(flat_pools, int(self.counts(own).sum()))
        return self.wrapped(own, Typed(self.inner, inner_columns)).columns
