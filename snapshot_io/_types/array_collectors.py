"""The collectors of arrays, numbers and strings.

`add` runs once for every value, so each kind starts with a test for the common case that needs no conversion.
"""

from typing import Any

import numpy as np

from snapshot_io._errors import too_large
from snapshot_io._types import dtypes
from snapshot_io._types.coercion import to_array
from snapshot_io._types.columns import STRING_OVERHEAD, Column, from_shapes, object_array
from snapshot_io._types.dtypes import Array
from snapshot_io._types.field_type import Collector
from snapshot_io._types.foreign import warn_of_palette
from snapshot_io._types.shaped_type import wrong_shape
from snapshot_io._types.specs import (
    TensorSpec,
    shape_fits,
)

_MAX_KNOWN_SHAPES = 4096
_NDARRAY = np.ndarray


def array_collector(spec: TensorSpec, max_bytes: int) -> Collector:
    if dtypes.is_string(spec.dtype):
        return _Strings(spec, max_bytes)
    plain = spec.dtype.kind in "biu" or spec.dtype in (np.float32, np.float64)
    return _Scalars(spec, max_bytes) if plain and spec.shape == () else _Arrays(spec, max_bytes)


class _Tensors(Collector):
    spec: TensorSpec

    def __init__(self, spec: TensorSpec, max_bytes: int) -> None:
        self.spec = spec
        self._dtype = spec.dtype
        self._max_bytes = max_bytes
        self._items: list[Any] = []
        self._shapes: list[tuple[int, ...]] = []
        self._has_warned = False

    def _warn_once(self) -> None:
        if not self._has_warned:
            warn_of_palette()
            self._has_warned = True

    def _checked(self, value: Any) -> Array:
        array, _ = to_array(value, self._dtype, self._warn_once)
        expected = self.spec.shape
        if not shape_fits(array.shape, expected):
            # An empty list can't say what its rows would have looked like.
            if not (isinstance(value, list) and not value and expected and not expected[0]):
                raise wrong_shape(self.spec.shape, array.shape)
            array = array.reshape([size or 0 for size in expected])
        if expected is None:
            TensorSpec(array.shape, self._dtype)  # Checks the rank against the limit.
        if array.nbytes > self._max_bytes:
            raise too_large(array.nbytes, self._max_bytes)
        return array

    def truncate(self, count: int) -> None:
        del self._items[count:], self._shapes[count:]


class _Scalars(_Tensors):
    def __init__(self, spec: TensorSpec, max_bytes: int) -> None:
        super().__init__(spec, max_bytes)
        dtype = spec.dtype
        self._size: int = dtype.itemsize
        self._always_fit = {dtype.type, {"bool": bool, "float64": float}.get(dtype.name)}
        self._low, self._high = (np.iinfo(dtype).min, np.iinfo(dtype).max) if dtype.kind in "iu" else (0, -1)

    def add(self, value: Any) -> int:
        kind = type(value)
        if not ((kind is int and self._low <= value <= self._high) or kind in self._always_fit):
            value = self._checked(value)[()]
        self._items.append(value)
        return self._size

    def drain(self) -> list[Column]:
        items, self._items = self._items, []
        return [np.array(items, self._dtype)]


class _Arrays(_Tensors):
    def __init__(self, spec: TensorSpec, max_bytes: int) -> None:
        super().__init__(spec, max_bytes)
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
                self._known_shapes[shape] = shape
        data = value.tobytes()
        self._items.append(data)
        self._shapes.append(shape)
        return len(data)

    def drain(self) -> list[Column]:
        column = from_shapes(np.frombuffer(b"".join(self._items), self._dtype), self._shapes)
        self.truncate(0)
        return [column]


class _Strings(_Tensors):
    def __init__(self, spec: TensorSpec, max_bytes: int) -> None:
        super().__init__(spec, max_bytes)
        self._scalar = spec.shape == ()
        self._plain_type = (str if spec.dtype.kind == "U" else bytes) if self._scalar else None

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

    def drain(self) -> list[Column]:
        column: Column
        if self._scalar:
            column = object_array(self._items)
        else:
            column = from_shapes(object_array([item for strings in self._items for item in strings]), self._shapes)
        self.truncate(0)
        return [column]
