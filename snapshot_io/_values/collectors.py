"""Collectors check and copy one field's values as they are written, and hand them over as columns.

`add` runs once for every value, so each kind starts with a test for the common case that needs no conversion.
"""

import copy
from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from snapshot_io._errors import Misfit, UnsupportedError
from snapshot_io._values import dtypes
from snapshot_io._values.casting import describe
from snapshot_io._values.coercion import to_array
from snapshot_io._values.columns import STRING_OVERHEAD, Column, from_shapes, object_array
from snapshot_io._values.containers import Ragged, Sparse
from snapshot_io._values.dtypes import Array
from snapshot_io._values.fields import assemble, decompose, shape_of
from snapshot_io._values.foreign import warn_of_palette
from snapshot_io._values.specs import (
    RaggedSpec,
    SparseSpec,
    TensorSpec,
    ValueSpec,
    column_specs,
    shape_fits,
    with_free_dimensions,
)

_MAX_KNOWN_SHAPES = 4096
_NDARRAY = np.ndarray


class Collector(ABC):
    spec: ValueSpec

    @abstractmethod
    def add(self, value: Any) -> int:
        """Take a copy of `value` and return its size in bytes, or raise Misfit."""

    @abstractmethod
    def truncate(self, count: int) -> None:
        """Forget all but the first `count` values."""

    @abstractmethod
    def drain(self) -> list[Column]:
        """The columns of the values so far, of which there must be some; the collector starts afresh."""


def infer_spec(value: Any) -> ValueSpec:
    """The spec that a field's first value implies: its kind, dtype and rank."""
    spec: ValueSpec
    if isinstance(value, Sparse):
        spec = SparseSpec(shape_of(value), to_array(value.values)[1])
    elif isinstance(value, Ragged):
        *splits, values = decompose(value)
        spec = RaggedSpec(shape_of(value), to_array(values)[1], len(splits), np.result_type(*splits))
    else:
        array, dtype = to_array(value, on_palette=lambda: None)  # The field's collector will warn.
        spec = TensorSpec(array.shape, dtype)
    return with_free_dimensions(spec)


def collector_for(spec: ValueSpec, max_bytes: int) -> Collector:
    if not isinstance(spec, TensorSpec):
        return _Composites(spec, max_bytes)
    if dtypes.is_string(spec.dtype):
        return _Strings(spec, max_bytes)
    plain = spec.dtype.kind in "biu" or spec.dtype in (np.float32, np.float64)
    return _Scalars(spec, max_bytes) if plain and spec.shape == () else _Arrays(spec, max_bytes)


def wrong_shape(spec: ValueSpec, shape: Any) -> Misfit:
    if spec.shape is not None and shape is not None and len(shape) != len(spec.shape):
        return Misfit(
            f"expected {len(spec.shape)} axes, got the shape {shape}. Reshape it, or give a spec whose shape is None"
        )
    return Misfit(f"expected the shape {spec.shape}, got {shape}. In a spec, None lets a dimension vary")


def too_large(size: int, max_bytes: int) -> UnsupportedError:
    return UnsupportedError(
        f"its {size:,} bytes are over this format's limit of {max_bytes / 2**30:.0f} GiB for an element. Split it"
    )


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
                raise wrong_shape(self.spec, array.shape)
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


class _Composites(Collector):
    def __init__(self, spec: RaggedSpec | SparseSpec, max_bytes: int) -> None:
        self.spec = spec
        self._kind = Ragged if isinstance(spec, RaggedSpec) else Sparse
        self._parts = [collector_for(column, max_bytes) for column in column_specs(spec)]

    def add(self, value: Any) -> int:
        if not isinstance(value, Ragged | Sparse) or not isinstance(value, self._kind):
            raise Misfit(f"expected a {self._kind.__name__}, got {describe(value)}")
        arrays = decompose(value)
        if len(arrays) != len(self._parts):
            raise Misfit(f"expected {self.spec}, got a Ragged with {len(arrays) - 1} levels of row splits")
        try:
            # Its arrays may have changed since it was made.
            assemble(self._kind is Sparse, arrays)
        except ValueError as error:
            raise Misfit(str(error)) from None
        shape = list(shape_of(value))
        if self._kind is Ragged and self.spec.shape is not None:
            for axis, (size, splits) in enumerate(zip(self.spec.shape[1:], arrays[:-1], strict=False), 1):
                if size is not None and (np.diff(splits) == size).all():
                    shape[axis] = size
        if not shape_fits(tuple(shape), self.spec.shape):
            raise wrong_shape(self.spec, tuple(shape))
        return sum(part.add(array) for part, array in zip(self._parts, arrays, strict=True))

    def truncate(self, count: int) -> None:
        for part in self._parts:
            part.truncate(count)

    def drain(self) -> list[Column]:
        return [column for part in self._parts for column in part.drain()]


def says_no_dtype(value: Any) -> bool:
    """Whether a value is made of empty Python lists, for which numpy's float64 is only a guess."""
    if isinstance(value, Ragged | Sparse):
        values = value.values
        return says_no_dtype(values) if isinstance(values, Ragged) else not values.size and values.dtype == np.float64
    if isinstance(value, np.ndarray):
        return not value.size and value.dtype == object
    return isinstance(value, list) and all(isinstance(item, list) and says_no_dtype(item) for item in value)


class Undecided(Collector):
    """A field that began with empty values. The first value with content decides its dtype and rank."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._empties: list[Any] = []
        self._guess: Collector | None = None
        self.decided: Collector | None = None

    def add(self, value: Any) -> int:
        if self.decided is not None:
            return self.decided.add(value)
        if not says_no_dtype(value):
            collector = collector_for(infer_spec(value), self._max_bytes)
            try:
                for empty in self._empties:
                    collector.add(empty)
            except Misfit:
                raise Misfit(
                    f"expected something like the earlier {self._empties[0]!r}, got {describe(value)}"
                ) from None
            size = collector.add(value)
            self.decided = collector
            return size
        if self._guess is None:
            self._guess = collector_for(infer_spec(value), self._max_bytes)
        size = self._guess.add(value)
        self._empties.append(copy.deepcopy(value))
        return size

    def truncate(self, count: int) -> None:
        if count <= len(self._empties):
            self.decided = None
        del self._empties[count:]
        for collector in (self._guess, self.decided):
            if collector is not None:
                collector.truncate(count)

    def settled(self) -> Collector:
        """The collector to go on with: the decided one, or else numpy's guess."""
        collector = self.decided or self._guess
        assert collector is not None
        return collector

    def drain(self) -> list[Column]:
        return self.settled().drain()
