"""A list that makes no array: of records, of unequal lists or arrays, or with None in it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import islice, repeat
from typing import Any

import numpy as np

from snapshot_io._base.errors import TypeMismatch, UnsupportedError
from snapshot_io._base.limits import MAX_BLOCK_BYTES, MAX_HOLLOW_ITEMS
from snapshot_io._columns.batches import ListBatch, Nullable
from snapshot_io._columns.coercion import offers_array
from snapshot_io._columns.columns import Column, inconsistent_pools
from snapshot_io._columns.containers import VarLen, offsets_of
from snapshot_io._columns.dtypes import INT64, STRING_TYPES, Array, describe
from snapshot_io._columns.foreign import items_of_column
from snapshot_io._kernels.collecting import kernel_or
from snapshot_io._schema.field_type import (
    Adder,
    Collecting,
    Collector,
    FieldType,
    Typed,
    register,
    type_from_json,
    type_of,
    type_to_json,
)
from snapshot_io._schema.kinds.base import WrapperType
from snapshot_io._schema.kinds.tensor import PREVIEW_VALUES


@dataclass(frozen=True)
class ListSpec:
    """The spec of a field that is a Python list. A list that makes one array is inferred as a TensorSpec instead.

    Args:
        item: The spec of each item. It may be a dict or a tuple of specs.

    Example:
        >>> sio.write("a.snap", [[{"role": "user"}, {"role": "assistant"}]]).spec
        ListSpec({'role': TensorSpec((), 'str')})
    """

    item: Any

    def __repr__(self) -> str:
        return f"ListSpec({self.item!r})"


def items_of(value: Any) -> Sequence[Any] | None:
    """What a value holds along its first axis, or None if it has no such axis."""
    if isinstance(value, list):
        return value
    if isinstance(value, ListBatch | Nullable | VarLen):
        return list(value)
    if isinstance(value, STRING_TYPES) or not offers_array(value):
        return None
    if type(value) is np.ndarray and value.dtype == object:
        return list(value) if value.ndim else None
    return items_of_column(value)


@register
class ListType(WrapperType):
    """The type of a list field. The first column has each list's length."""

    kind = "list"
    spec_class = ListSpec
    own_dtype = INT64
    levels = 1

    def __str__(self) -> str:
        return f"a list of ({self.inner})"

    @classmethod
    def from_spec(cls, spec: Any, is_declared: bool) -> FieldType:
        return cls(type_of(spec.item, is_declared), is_declared)

    def around(self, inner: FieldType, is_declared: bool | None = None) -> "ListType":
        if inner is self.inner and is_declared is None:
            return self
        return ListType(inner, self.is_declared if is_declared is None else is_declared)

    def item_type(self) -> FieldType:
        return self.inner

    def counts(self, own: Array) -> Array:
        self._check_lengths(int(own.min(initial=0)), int(own.max(initial=0)))
        return own

    def _check_lengths(self, shortest: int, longest: int) -> None:
        if shortest < 0 or longest > MAX_BLOCK_BYTES:
            raise inconsistent_pools("a list claims an impossible length")
        # Items that take no space can't be checked against the size of a pool.
        check_hollow_items(self.inner, longest)

    def collector(self, collecting: Collecting) -> Collector:
        return ListCollector(self, self.inner.collector(collecting), [])

    def element(self, arrays: Sequence[Any]) -> list[Any]:
        length = int(arrays[0])
        self._check_lengths(length, length)
        return list(self.inner.elements(self.inner_columns(arrays, length), length))

    def elements(self, columns: Sequence[Column], count: int) -> Iterable[Any]:
        lengths, inner_columns, num_items = self.unwrapped(columns)
        items = iter(self.inner.elements(inner_columns, num_items))
        return map(list, map(islice, repeat(items), lengths.tolist()))

    def batch(self, columns: Sequence[Column]) -> ListBatch:
        lengths, inner_columns, _ = self.unwrapped(columns)
        return ListBatch(self.inner.batch(inner_columns), offsets_of(lengths))

    def to_json(self) -> dict[str, Any]:
        return {"item": type_to_json(self.inner, self.is_declared)}

    @classmethod
    def from_json(cls, stored: dict[str, Any], is_declared: bool) -> FieldType:
        return cls(type_from_json(stored["item"], is_declared), is_declared)

    def plain(self, value: Any) -> Any:
        return list(map(self.inner.plain, value))

    def preview(self, value: Any) -> str:
        more = ", ..." if len(value) > PREVIEW_VALUES else ""
        return f"list[{len(value)}] [{', '.join(map(self.inner.preview, value[:PREVIEW_VALUES]))}{more}]"


def check_hollow_items(item_type: FieldType, count: int) -> None:
    if count > MAX_HOLLOW_ITEMS and not item_type.columns:
        raise UnsupportedError(
            f"a list of {count:,} items that hold no value is over the limit of {MAX_HOLLOW_ITEMS:,}"
        )


class ListCollector(Collector):
    """A collector of lists, which keeps their lengths and passes their items on to `items`."""

    def __init__(self, field: ListType, items: Collector, lengths: list[int]) -> None:
        self._field = field
        self.items = items
        self.lengths = lengths

    def add(self, value: Any) -> int:
        items = value if type(value) is list else items_of(value)
        if items is None:
            raise TypeMismatch(f"expected a list, got {describe(value)}")
        items = tuple(items)  # Converting an item can run code that changes the list.
        length = len(items)
        if length > MAX_HOLLOW_ITEMS:
            check_hollow_items(self._field.inner, length)
        add, size = self.items.add, INT64.itemsize
        for item in items:
            size += add(item)
        self.lengths.append(length)
        return size

    def adder(self) -> Adder:
        return kernel_or(self.add, "list", self.lengths, self.items.adder(), MAX_HOLLOW_ITEMS)

    def truncate(self, count: int) -> None:
        del self.lengths[count:]
        self.items.truncate(sum(self.lengths))

    def drain(self) -> Typed:
        lengths = np.array(self.lengths, INT64)
        self.lengths.clear()
        return self._field.wrapped(lengths, self.items.drain())
