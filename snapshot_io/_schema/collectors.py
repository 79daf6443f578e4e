"""The collectors that check and copy the arrays, numbers or strings of one column.

Each kind of field makes its own `Collector`, and those of records, lists and nullables pass their parts on to others.
So a dict goes to the RecordCollector in `kinds/record.py`, and every array in it ends up here.

`add` runs once for every value, so each kind starts with a test for the common case that needs no conversion.
"""

import functools
import struct
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np

from snapshot_io import _kernels
from snapshot_io._base.errors import TypeMismatch, too_large
from snapshot_io._columns import dtypes
from snapshot_io._columns.coercion import to_array, to_rounded_array
from snapshot_io._columns.columns import (
    STRING_OVERHEAD,
    Column,
    JoinedStrings,
    Shape,
    TensorSpec,
    empty_column,
    from_shapes,
    object_array,
    shape_fits,
)
from snapshot_io._columns.containers import VarLen
from snapshot_io._columns.dtypes import FLOAT64, INT64, Array, DType
from snapshot_io._columns.libraries import is_frame
from snapshot_io._kernels.collecting import kernel_or, new_pieces
from snapshot_io._schema.field_type import Adder, Collecting
from snapshot_io._schema.statistics import ValueStatistics

_MAX_KNOWN_SHAPES = 4096
_NDARRAY = np.ndarray


def wrong_shape(expected: Shape, shape: Any) -> TypeMismatch:
    if expected is not None and shape is not None and len(shape) != len(expected):
        return TypeMismatch(
            f"expected {len(expected)} axes, got the shape {shape}. Reshape it, or give a spec whose shape is None"
        )
    return TypeMismatch(f"expected the shape {expected}, got {shape}. In a spec, None lets a dimension vary")


def converter(dtype: DType, seen: ValueStatistics | None, collecting: Collecting) -> Callable[[Any], Array]:
    """What makes arrays of `dtype` for a field. An inferred one has `seen`, and one whose dtype was given has None."""
    if seen is not None and seen.holders:
        return functools.partial(seen.to_array, widen=collecting.widen)
    convert = to_rounded_array if collecting.round_floats and seen is None else to_array
    return lambda value: convert(value, dtype)[0]


class ArrayCollector(ABC):
    """The base of the collectors of one column.

    An empty vector fits any spec that allows no rows. It gets the spec's other axes, unless `keeps_empties`.
    """

    def __init__(
        self, spec: TensorSpec, collecting: Collecting, seen: ValueStatistics | None, keeps_empties: bool
    ) -> None:
        self._spec = spec
        self._dtype = spec.dtype
        self._collecting = collecting
        self._to_array = converter(spec.dtype, seen, collecting)
        self._numbers = _plain_numbers(spec.dtype, seen if collecting.widen else None)
        self._keeps_empties = keeps_empties

    @abstractmethod
    def add(self, value: Any) -> int: ...

    def _checked(self, value: Any) -> Array:
        array = self._to_array(value)
        if array.ndim == 2 and is_frame(value):
            self._collecting.check_matrix(value)
        elif array.ndim == 3 and isinstance(value, list):
            for frame in filter(is_frame, value):
                self._collecting.check_matrix(frame)
        expected = self._spec.shape
        if not shape_fits(array.shape, expected):
            if not (array.shape == (0,) and expected and not expected[0]):
                raise wrong_shape(expected, array.shape)
            if not self._keeps_empties:
                array = array.reshape([size or 0 for size in expected])
        if expected is None:
            TensorSpec(array.shape, self._dtype)  # Checks the rank against the limit.
        if array.nbytes > self._collecting.max_bytes:
            raise too_large(array.nbytes, self._collecting.max_bytes)
        return array

    def adder(self) -> Adder:
        return self.add

    def _numbers_for_kernel(self) -> tuple[Any, ...]:
        kind, size, low, high = self._numbers
        return self._dtype, kind, size, low, min(high, 2**63 - 1)

    @abstractmethod
    def truncate(self, count: int) -> None: ...

    @abstractmethod
    def drain(self) -> Column: ...


def _is_like_python_number(dtype: DType) -> bool:
    return dtype.kind in "biu" or dtype in (np.float32, np.float64)


@functools.lru_cache(256)
def _plain_numbers(dtype: DType, seen: ValueStatistics | None) -> tuple[str, int, int, int]:
    """For a kernel: the dtype's kind and size, and the lowest and highest int that is stored with no further check.

    With `seen`, Python's numbers count as int64 and float64, and so are left out where those would widen the dtype.
    """
    if not _is_like_python_number(dtype):
        return " ", 0, 0, -1
    kind, size = dtype.kind, dtype.itemsize
    if kind == "f" and seen is not None and not seen.absorbs(FLOAT64):
        return "-", size, 0, -1
    if kind == "b" or (seen is not None and not seen.absorbs(INT64)):
        return kind, size, 0, -1
    if kind == "f":
        return kind, size, -(2**24), 2**24
    return kind, size, int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)


class _Scalars(ArrayCollector):
    """A collector of single numbers or bools."""

    def __init__(self, spec: TensorSpec, *others: Any) -> None:
        super().__init__(spec, *others)
        dtype = spec.dtype
        self._pieces = new_pieces()
        self._size: int = dtype.itemsize
        self._numpy_type = dtype.type
        self._python_type = {"?": bool, "d": float}.get(dtype.char)
        self._pack = struct.Struct(dtype.char).pack
        self._low, self._high = self._numbers[2:]

    def add(self, value: Any) -> int:
        kind = type(value)
        if (kind is int and self._low <= value <= self._high) or kind is self._python_type:
            value = self._pack(value)
        elif kind is not self._numpy_type:
            value = self._checked(value)[()]
        self._pieces.append(value)
        return self._size

    def adder(self) -> Adder:
        return kernel_or(self.add, "scalar", self._pieces, *self._numbers_for_kernel())

    def truncate(self, count: int) -> None:
        self._pieces.truncate(count)

    def drain(self) -> Column:
        return np.frombuffer(self._pieces.drain(), self._dtype)


class _Arrays(ArrayCollector):
    """A collector of arrays of numbers or times."""

    def __init__(self, spec: TensorSpec, *others: Any) -> None:
        super().__init__(spec, *others)
        self._pieces = new_pieces()
        self._shapes: list[tuple[int, ...]] = []
        # Each maps to itself: keeping a new tuple for every value would set off the garbage collector.
        self._known_shapes: dict[tuple[int, ...], tuple[int, ...]] = {}

    def add(self, value: Any) -> int:
        if (
            type(value) is not _NDARRAY
            or value.dtype != self._dtype
            or (shape := self._known_shapes.get(value.shape)) is None
        ):
            value = self._checked(value)
            shape = value.shape
            if len(self._known_shapes) < _MAX_KNOWN_SHAPES:
                shape = self._known_shapes.setdefault(shape, shape)
        data = value.tobytes()
        self._pieces.append(data)
        self._shapes.append(shape)
        return len(data)

    def adder(self) -> Adder:
        numbers = self._numbers_for_kernel()
        limits = (self._spec.shape, self._collecting.max_bytes // self._dtype.itemsize)
        return kernel_or(self.add, "array", self._pieces, *numbers, self._shapes, self._known_shapes, *limits)

    def truncate(self, count: int) -> None:
        self._pieces.truncate(count)
        del self._shapes[count:]

    def drain(self) -> Column:
        if not self._shapes:
            return empty_column(self._spec)
        column: Column
        if self._spec.shape == (None,) and self._shapes[0] != self._shapes[-1]:
            # The sizes of vectors tell their shapes, which spares a walk through those.
            offsets = np.frombuffer(bytes(8) + self._pieces.ends(), INT64) // self._dtype.itemsize
            column = VarLen(np.frombuffer(self._pieces.drain(), self._dtype), np.diff(offsets)[:, None], offsets)
        else:
            column = from_shapes(np.frombuffer(self._pieces.drain(), self._dtype), self._shapes)
        self._shapes.clear()
        return column


class _Strings(ArrayCollector):
    """A collector of strings, or of arrays of them."""

    def __init__(self, spec: TensorSpec, *others: Any) -> None:
        super().__init__(spec, *others)
        self._items: list[Any] = []
        self._shapes: list[tuple[int, ...]] = []
        self._scalar = spec.shape == ()
        self._plain_type = {"U": str, "S": bytes}.get(spec.dtype.kind) if self._scalar else None

    def add(self, value: Any) -> int:
        if type(value) is not self._plain_type:
            array = self._checked(value)
            if not self._scalar:
                strings = array.reshape(-1).tolist()
                self._items.append(strings)
                self._shapes.append(array.shape)
                return sum(map(len, strings)) + STRING_OVERHEAD * len(strings)
            value = array[()]
        self._items.append(value)
        return len(value) + STRING_OVERHEAD

    def adder(self) -> Adder:
        if self._plain_type is None:
            return self.add
        return kernel_or(self.add, "string", self._items, self._plain_type, STRING_OVERHEAD)

    def truncate(self, count: int) -> None:
        del self._items[count:], self._shapes[count:]

    def drain(self) -> Column:
        if not self._items:
            return empty_column(self._spec)
        if self._scalar:
            column = self._joined_text() or object_array(self._items)
        else:
            column = from_shapes(object_array([item for strings in self._items for item in strings]), self._shapes)
        self.truncate(0)
        return column

    def _joined_text(self) -> Any:
        """An encoder would hold the GIL to fetch each string from another core's cache. Here they are at hand."""
        if self._plain_type is not str or not self._collecting.joins_text or _kernels.compiled is None:
            return None
        lengths, data = _kernels.compiled.join_strings(self._items)
        return JoinedStrings.of_lengths(data, lengths, is_text=True)


class _Boxed(_Strings):
    """A collector of Decimals or UUIDs, as the bytes that store them."""

    def _checked(self, value: Any) -> Array:
        array = super()._checked(value)
        return object_array(list(map(dtypes.BOXES[self._dtype].to_bytes, array.flat))).reshape(array.shape)


def array_collector(
    spec: TensorSpec, collecting: Collecting, seen: ValueStatistics | None = None, *, keeps_empties: bool = False
) -> ArrayCollector:
    kind: Any = _Arrays
    if spec.dtype in dtypes.BOXES:
        kind = _Boxed
    elif dtypes.is_string(spec.dtype):
        kind = _Strings
    elif spec.shape == () and _is_like_python_number(spec.dtype):
        kind = _Scalars
    collector: ArrayCollector = kind(spec, collecting, seen, keeps_empties)
    return collector
