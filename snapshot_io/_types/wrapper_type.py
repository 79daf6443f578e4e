"""What lists and nullables share: each element has some number of values of an inner type.

The first column says how many. The others are the inner type's pools.
"""

from abc import abstractmethod
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, ClassVar, TypeVar

from snapshot_io._lazy import cached_property
from snapshot_io._limits import MAX_DEPTH
from snapshot_io._types import nests, pools
from snapshot_io._types.columns import Column, as_varlen, flat_values
from snapshot_io._types.containers import offsets_of
from snapshot_io._types.dtypes import Array, DType
from snapshot_io._types.field_type import FieldType, Typed
from snapshot_io._types.seen_values import SeenValues
from snapshot_io._types.specs import TensorSpec

W = TypeVar("W", bound="WrapperType")


class WrapperType(FieldType):
    own_dtype: ClassVar[DType]
    levels: ClassVar[int]  # What it adds to the depth of nesting.

    def __init__(self, inner: FieldType, is_declared: bool = False) -> None:
        self.depth: int = self.levels + getattr(inner, "depth", 0)
        if self.depth > MAX_DEPTH:
            raise nests.too_deep()
        super().__init__(self.spec_class(inner.spec), is_declared)
        self.inner = inner

    @abstractmethod
    def around(self: W, inner: FieldType, is_declared: bool | None = None) -> W:
        """The same wrapper around another type."""

    @abstractmethod
    def counts(self, own: Array) -> Array:
        """The number of inner values for each entry of the first column. Raises CorruptSnapshotError."""

    def declared(self: W, is_declared: bool) -> W:
        return self.around(self.inner.declared(is_declared), is_declared)

    def column_specs(self) -> list[TensorSpec]:
        return [TensorSpec((), self.own_dtype), *self.inner.pools]

    @cached_property
    def layout(self) -> Hashable:
        return self.kind, self.inner.layout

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
        regrouped: list[Column] = [pools.grouped(pool.values, pool.offsets[offsets]) for pool in inner_pools]
        return [pools.grouped(flat_values(columns[0]), offsets), *regrouped]

    def unpooled(self, flat_pools: Iterator[Array], count: int) -> list[Column]:
        own = pools.of_length(next(flat_pools), count)
        inner_columns = self.inner.unpooled(flat_pools, int(self.counts(own).sum()))
        return self.wrapped(own, Typed(self.inner, inner_columns)).columns

    def observing(self, columns: Sequence[Column]) -> FieldType:
        return self.around(self.inner.observing(self.unwrapped(columns)[1]))

    def with_each_seen(self, change: Callable[[SeenValues], SeenValues]) -> FieldType:
        return self.around(self.inner.with_each_seen(change))

    def with_free_dimensions(self) -> FieldType:
        return self.around(self.inner.with_free_dimensions())
