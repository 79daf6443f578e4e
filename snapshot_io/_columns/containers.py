"""The public containers for values that one ndarray can't hold, and their padding into one that can.

The arithmetic on offsets and indices that they share with the rest of the package is at the end.
"""

import operator
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from snapshot_io import _kernels
from snapshot_io._base.arguments import choice, integer
from snapshot_io._base.errors import TypeMismatch
from snapshot_io._columns import dtypes
from snapshot_io._columns.coercion import to_array
from snapshot_io._columns.dtypes import INT64, Array, DType, cast_exactly


class BatchContainer:
    """The base of a field's batch that is no ndarray. Python's own `==` would give one False for all its elements."""

    __slots__ = ()
    __hash__ = object.__hash__

    def _compared(self, compare: Callable[[Any, Any], Any], other: Any) -> Any:
        raise TypeError(
            f"This {type(self).__name__} can't be compared element by element. Compare the items of its to_list(), "
            "or the array that to_padded() gives."
        )

    def __eq__(self, other: object) -> Any:
        return self._compared(operator.eq, other)

    def __ne__(self, other: object) -> Any:
        return self._compared(operator.ne, other)

    def __lt__(self, other: Any) -> Any:
        return self._compared(operator.lt, other)

    def __le__(self, other: Any) -> Any:
        return self._compared(operator.le, other)

    def __gt__(self, other: Any) -> Any:
        return self._compared(operator.gt, other)

    def __ge__(self, other: Any) -> Any:
        return self._compared(operator.ge, other)

    def __bool__(self) -> bool:
        raise TypeError(f"A {type(self).__name__} has no one truth value. Test its len(), or its items.")


class Ragged(BatchContainer):
    """Rows of different lengths: row i is `values[row_splits[i]:row_splits[i + 1]]`.

    Two of them are equal if all their rows are. Any other comparison raises a TypeError.

    Args:
        values: All the rows' items, end to end. For one more level of rows, another Ragged.
        row_splits: Where each row starts, and then where the last one ends.

    Raises:
        ValueError: `row_splits` doesn't rise from 0 to the number of values.

    Example:
        >>> sio.Ragged([1, 2, 3], [0, 2, 2, 3]).to_list()
        [[1, 2], [], [3]]
    """

    __slots__ = ("row_splits", "values")
    __array_ufunc__ = None
    __hash__ = None  # type: ignore[assignment]

    def __init__(self, values: Any, row_splits: Any) -> None:
        self.values: Ragged | Array = values if isinstance(values, Ragged) else _array("values", values)
        narrow = getattr(row_splits, "dtype", None) == np.int32
        self.row_splits = splits = _array("row_splits", row_splits, np.dtype(np.int32) if narrow else INT64)
        if not isinstance(self.values, Ragged) and self.values.ndim == 0:
            raise ValueError("values must have at least one axis")
        if splits.ndim != 1 or not len(splits) or splits[0] or splits[-1] != len(self.values):
            raise ValueError(f"row_splits must run from 0 to len(values), which is {len(self.values)}, not {splits}")
        if (splits[1:] < splits[:-1]).any():
            raise ValueError(f"row_splits must never decrease, but they are {splits}")

    def __len__(self) -> int:
        return len(self.row_splits) - 1

    def __getitem__(self, index: Any) -> Any:
        if not isinstance(index, slice):
            row = position_in(index, len(self))
            return self.values[self.row_splits[row] : self.row_splits[row + 1]]
        rows = range(len(self))[index]
        if rows.step != 1:
            return take_ragged(self, np.arange(rows.start, rows.stop, rows.step))
        splits = self.row_splits[rows.start : rows.start + len(rows) + 1]
        return Ragged(self.values[splits[0] : splits[-1]], splits - splits[0])

    def __iter__(self) -> Iterator[Any]:
        return (self.values[start:stop] for start, stop in pairwise(self.row_splits.tolist()))

    def _compared(self, compare: Callable[[Any, Any], Any], other: Any) -> Any:
        # A Ragged is also one element's value, and elements have to be comparable.
        if type(self) is type(other) is Ragged and compare in (operator.eq, operator.ne):
            return compare(_same(self.row_splits, other.row_splits) and _same(self.values, other.values), True)
        return super()._compared(compare, other)

    def __repr__(self) -> str:
        return f"Ragged(values={self.values!r}, row_splits={self.row_splits!r})"

    def to_list(self) -> list[Any]:
        """The rows as nested Python lists."""
        values = self.values.to_list() if isinstance(self.values, Ragged) else self.values.tolist()
        return [values[start:stop] for start, stop in pairwise(self.row_splits.tolist())]

    def to_padded(
        self, fill: Any = None, *, length: int | None = None, side: str = "right", dtype: Any = None
    ) -> Array:
        """One array in which `fill` pads the short rows. `length`, `side` and `dtype` are as in VarLen."""
        padding, lengths = Padding.checked(length, side), np.diff(self.row_splits)
        values = self.values.to_padded(fill, dtype=dtype) if isinstance(self.values, Ragged) else self.values
        return padding.rows(values, lengths, fill, dtype)

    def mask(self, length: int | None = None, side: str = "right") -> Array:
        """True where, in the first two axes of `to_padded` with this `length` and `side`, a row has an item."""
        return Padding.checked(length, side).mask(np.diff(self.row_splits))


def take_ragged(ragged: Ragged, rows: Array) -> Ragged:
    items, splits = spread(ragged.row_splits, rows)
    values = take_ragged(ragged.values, items) if isinstance(ragged.values, Ragged) else ragged.values[items]
    return Ragged(values, splits.astype(ragged.row_splits.dtype))


class Sparse:
    """An array that holds `values[i]` at `indices[i]`, and nothing elsewhere.

    Args:
        indices: A row of coordinates for each value.
        values: The values, along one axis.
        dense_shape: The shape of the whole array.

    Raises:
        ValueError: The three don't agree, or an index lies outside the shape.

    Example:
        >>> sio.Sparse([[0, 1]], [7], [2, 2]).to_dense().tolist()
        [[0, 7], [0, 0]]
    """

    __slots__ = ("dense_shape", "indices", "values")

    def __init__(self, indices: Any, values: Any, dense_shape: Any) -> None:
        self.values = _array("values", values)
        self.dense_shape = _array("dense_shape", dense_shape, INT64)
        self.indices = _array("indices", indices, INT64)
        if self.values.ndim != 1 or self.dense_shape.ndim != 1 or (self.dense_shape < 0).any():
            raise ValueError("values and dense_shape must have one axis each, and no dimension may be negative")
        shape = (len(self.values), len(self.dense_shape))
        if self.indices.shape == (0,) and not shape[0]:
            self.indices = self.indices.reshape(shape)
        if self.indices.shape != shape:
            raise ValueError(f"indices must have the shape {shape}, a row for each value, not {self.indices.shape}")
        if ((self.indices < 0) | (self.indices >= self.dense_shape)).any():
            raise ValueError(f"indices must lie inside the dense shape {self.dense_shape.tolist()}")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sparse) and all(_same(getattr(self, n), getattr(other, n)) for n in self.__slots__)

    def __repr__(self) -> str:
        return f"Sparse(indices={self.indices!r}, values={self.values!r}, dense_shape={self.dense_shape!r})"

    def to_dense(self, fill: Any = None) -> Array:
        """The whole array, with `fill` (by default zero or the empty string) where there is no value."""
        dense = filled_with((1, *self.dense_shape.tolist()), fill, self.values)
        dense[(np.zeros(len(self.values), INT64), *self.indices.T)] = self.values
        return dense.reshape(dense.shape[1:])


class VarLen(BatchContainer):
    """A batch of arrays whose shapes vary.

    Array i is `values[offsets[i]:offsets[i + 1]]` in the shape `shapes[i]`.

    Args:
        values: All the arrays' items, end to end.
        shapes: A row for each array. Where ranks differ, -1 pads the shorter ones.
        offsets: Where each array starts, and then where the last one ends. By default it follows from the shapes.

    Example:
        >>> batch = sio.write("a.snap", [[1, 2], [3]]).to_numpy()
        >>> batch[1].tolist(), batch.to_padded(-1).tolist()
        ([3], [[1, 2], [3, -1]])
    """

    __slots__ = ("offsets", "shapes", "values")

    def __init__(self, values: Array, shapes: Array, offsets: "Array | None" = None) -> None:
        self.values = values
        self.shapes = shapes
        self.offsets = offsets_of(np.abs(shapes).prod(axis=1)) if offsets is None else offsets

    def __len__(self) -> int:
        return len(self.shapes)

    def __getitem__(self, index: Any) -> Any:
        if not isinstance(index, slice):
            row = position_in(index, len(self))
            return shaped(self.values[self.offsets[row] : self.offsets[row + 1]], self.shapes[row].tolist())
        rows = range(len(self))[index]
        if rows.step != 1:
            items, offsets = spread(self.offsets, np.arange(rows.start, rows.stop, rows.step))
            return VarLen(self.values[items], self.shapes[index], offsets)
        offsets = self.offsets[rows.start : rows.start + len(rows) + 1]
        return VarLen(self.values[offsets[0] : offsets[-1]], self.shapes[index], offsets - offsets[0])

    def __iter__(self) -> Iterator[Any]:
        bounds = self.offsets.tolist()
        flat = map(self.values.__getitem__, map(slice, bounds, bounds[1:]))
        return flat if self._holds_vectors() else map(shaped, flat, self.shapes.tolist())

    def _holds_vectors(self) -> bool:
        return bool(self.shapes.shape[1] == 1 and self.shapes.min(initial=0) >= 0)

    def __repr__(self) -> str:
        return f"<VarLen of {len(self)} arrays, {len(self.values)} values of {self.values.dtype}>"

    def to_list(self) -> list[Any]:
        """The arrays as nested Python lists; `list(batch)` gives them as arrays."""
        return [item.tolist() if hasattr(item, "tolist") else item for item in self]

    def to_padded(
        self, fill: Any = None, *, length: int | None = None, side: str = "right", dtype: Any = None
    ) -> Array:
        """One array in which `fill` pads every axis to its longest.

        Args:
            fill: The padding. By default it is zero or the empty string.
            length: A size that each array's first axis is padded or cut to.
            side: The end of that axis at which it is padded or cut: "right" or "left".
            dtype: Another dtype for the result. Only a floating one may round the values.

        Raises:
            ValueError: The dtype can't hold `fill` or a value, or the arrays' ranks differ.

        Example:
            >>> batch = sio.write("a.snap", [[1, 2, 3], [4]]).to_numpy()
            >>> batch.to_padded(0, length=2, side="left").tolist(), batch.mask(2, "left").tolist()
            ([[2, 3], [0, 4]], [[True, True], [False, True]])
        """
        padding = Padding.checked(length, side)
        if self._holds_vectors():
            return padding.rows(self.values, self.shapes[:, 0], fill, dtype)
        values = in_dtype(self.values, dtype)
        if not len(self):
            return padding.dense(filled_with((0,) * (1 + self.shapes.shape[1]), fill, values), fill)
        arrays = [np.asarray(item, values.dtype) for item in VarLen(values, self.shapes, self.offsets)]
        return padding.arrays(arrays, fill, values)

    def mask(self, length: int | None = None, side: str = "right") -> Array:
        """True where, in the first two axes of `to_padded` with this `length` and `side`, an array has an item."""
        padding = Padding.checked(length, side)
        if not self.shapes.shape[1] or (len(self) and self.shapes.max() < 0):
            return padding.dense_mask([len(self)])
        return padding.mask(self.shapes[:, 0])


def shaped(flat: Array, shape: list[int]) -> Any:
    """One element's value from its flat items and its row of a VarLen's shapes."""
    if shape and shape[-1] < 0:
        shape = [size for size in shape if size >= 0]
    return flat.reshape(shape) if shape else flat[0]


class Padding(NamedTuple):
    """The length and side to which each element's first axis is padded. With no `length` it is the longest one's."""

    length: int | None = None
    side: str = "right"

    @classmethod
    def checked(cls, length: Any, side: Any) -> "Padding":
        return cls(None if length is None else integer("length", length, 0), choice("side", side, ("right", "left")))

    def width(self, lengths: Array) -> int:
        return int(lengths.max(initial=0)) if self.length is None else self.length

    def mask(self, lengths: Array) -> Array:
        """Where rows of these lengths have their items."""
        width = self.width(lengths)
        narrow = np.min_scalar_type(width)  # Comparing those is several times as quick.
        places = np.arange(width, dtype=narrow)
        places = places if self.side == "right" else places[::-1].copy()
        return np.asarray(places < lengths.astype(np.int64).clip(0, width).astype(narrow)[:, None])

    def places(self, lengths: Array) -> Array:
        """For each place in the padded rows: the number of its item, or for padding the number of all the items."""
        ends = lengths.cumsum()
        width = self.width(lengths)
        firsts = ends - (lengths if self.side == "right" else width)
        return np.asarray(np.where(self.mask(lengths), firsts[:, None] + np.arange(width), lengths.sum()))

    def rows(self, values: Array, lengths: Array, fill: Any, dtype: Any = None) -> Array:
        """`values` has the items of all the rows along its first axis."""
        lengths = lengths.astype(np.int64, copy=False)
        width, kept = self.width(lengths), values
        if width < lengths.max(initial=0):
            counts = np.minimum(lengths, width)
            kept = ranges_of(values, lengths.cumsum() - (lengths if self.side == "right" else counts), counts)
            lengths = counts
        kept = in_dtype(kept, dtype)
        items = filled_with((len(lengths) * width, *values.shape[1:]), fill, values if dtype is None else kept)
        padded = items.reshape(len(lengths), width, *values.shape[1:])
        places = np.arange(len(lengths)) * width + (0 if self.side == "right" else width - lengths)
        if not _copied_by_kernel(items, places, kept, lengths.cumsum() - lengths, lengths):
            padded[self.mask(lengths)] = kept
        return padded

    def arrays(self, arrays: Sequence[Array], fill: Any, like: Array) -> Array:
        """The later axes are padded at their ends, to their longest."""
        if len({array.ndim for array in arrays}) > 1:
            raise ValueError("Arrays of different ranks can't be padded to one shape. Use them one by one.")
        largest = [max(sizes) for sizes in zip(*(array.shape for array in arrays), strict=True)]
        if self.length is not None and (largest or not arrays):
            largest[:1] = [self.length]
        padded = filled_with((len(arrays), *largest), fill, like)
        for i, array in enumerate(arrays):
            corner: Any = [slice(size) for size in array.shape]
            if array.ndim:
                kept = min(len(array), largest[0])
                array = array[self._span(kept, len(array))]
                corner[0] = self._span(kept, largest[0])
            padded[(i, *corner, ...)] = array
        return padded

    def _span(self, count: int, length: int) -> slice:
        """The `count` places of `length` that lie away from the side."""
        return slice(count) if self.side == "right" else slice(length - count, length)

    def dense(self, batch: Array, fill: Any, dtype: Any = None) -> Array:
        """For a batch of one shape. One of scalars has no axis to pad."""
        if batch.ndim < 2 or self.length in (None, batch.shape[1]):
            return in_dtype(batch, dtype)
        items = batch.reshape(len(batch) * batch.shape[1], *batch.shape[2:])
        return self.rows(items, np.full(len(batch), batch.shape[1]), fill, dtype)

    def dense_mask(self, shape: Sequence[int]) -> Array:
        if len(shape) < 2:
            return np.ones(shape, bool)
        return self.mask(np.array([shape[1]])).repeat(shape[0], axis=0)


def filled_with(shape: Sequence[int], fill: Any, like: Array) -> Array:
    if like.dtype == object:
        padded = np.empty(shape, object)
        first = like.flat[0] if like.size else b""
        empty = first[:0] if isinstance(first, str | bytes) else None  # Decimals and the like have no empty value.
        padded.fill(empty if fill is None else fill)
        return padded
    if fill is None:
        return np.zeros(shape, like.dtype)
    try:
        # A float may round, as it does when it is assigned, but -1 must not become 255.
        exact = like.dtype.kind in "biu"
        return np.full(shape, cast_exactly(np.asarray(fill), like.dtype) if exact else fill, like.dtype)
    except TypeMismatch as error:
        raise ValueError(f"fill: {error}") from None


def in_dtype(values: Array, dtype: Any) -> Array:
    """The values in a user's `dtype`, if one was given. Only a floating dtype may round them."""
    if dtype is None:
        return values
    dtype = dtypes.in_memory(dtypes.normalize(dtype))
    is_floating = "float" in dtypes.name_of(dtype) or dtype.kind == "c"
    if not is_floating or not np.can_cast(dtypes.in_numpy_dtype(values[:0]).dtype, np.clongdouble):
        return _exactly_in(values, dtype)
    if values.dtype.kind == "c" and dtype.kind != "c":
        values = _exactly_in(values, values.real.dtype)
    values = dtypes.in_numpy_dtype(values)
    with np.errstate(over="ignore", invalid="ignore"):
        cast = values.astype(dtype, copy=False)
    if (overflowed := np.isfinite(values) & ~np.isfinite(cast)).any():
        raise ValueError(f"dtype: {dtypes.name_of(dtype)} can't hold the value {values[overflowed][0]}")
    return cast


def _exactly_in(values: Array, dtype: Any) -> Array:
    try:
        return cast_exactly(values, dtype)
    except TypeMismatch:
        raise ValueError(
            f"dtype: {dtypes.name_of(dtype)} can't hold all these values of {values.dtype}. Choose a dtype that does"
        ) from None


def _copied_by_kernel(target: Array, places: Array, values: Array, starts: Array, counts: Array) -> bool:
    return _kernels.compiled is not None and _kernels.compiled.scatter(target, places, values, starts, starts + counts)


def ranges_of(values: Array, starts: Array, counts: Array) -> Array:
    """The `counts[i]` items from each `starts[i]` on, end to end."""
    places = counts.cumsum() - counts
    items = np.empty((counts.sum(), *values.shape[1:]), values.dtype)
    if _copied_by_kernel(items, places, values, starts, counts):
        return items
    taken: Array = values.take(ranges_joined(starts, starts + counts), axis=0)
    return taken


def offsets_of(lengths: Any) -> Array:
    offsets = np.zeros(len(lengths) + 1, INT64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets


def ranges_joined(starts: Array, stops: Array) -> Array:
    """The numbers from each start up to its stop, end to end."""
    offsets = offsets_of(stops - starts)
    return np.asarray(np.arange(offsets[-1]) + np.repeat(starts - offsets[:-1], stops - starts))


def cut_ranges(cuts: Array, starts: Array, stops: Array) -> tuple[Array, Array, Array]:
    """The same ranges, divided so that each lies in one piece between `cuts`, and the number of each one's piece."""
    numbers = cuts.searchsorted(starts, "right") - 1
    if (stops <= cuts[numbers + 1]).all():
        return starts, stops, numbers
    ends = cuts.searchsorted(stops)
    ranges, numbers = np.arange(len(starts)).repeat(ends - numbers), ranges_joined(numbers, ends)
    starts, stops = np.maximum(starts[ranges], cuts[numbers]), np.minimum(stops[ranges], cuts[numbers + 1])
    is_filled = starts < stops
    return starts[is_filled], stops[is_filled], numbers[is_filled]


def spread(offsets: Array, rows: Array) -> tuple[Array, Array]:
    """The positions of all the items of `rows`, and the offsets of those rows once they are gathered."""
    starts = offsets[rows]
    lengths = offsets[rows + 1] - starts
    gathered = offsets_of(lengths)
    return np.arange(gathered[-1]) + np.repeat(starts - gathered[:-1], lengths), gathered


def in_slots(values: Array, filled: Array) -> Array:
    """An array with the values where `filled` is True, and zeros elsewhere."""
    slots = np.zeros((len(filled), *values.shape[1:]), values.dtype)
    slots[filled] = values
    return slots


def equal_groups(numbers: Array) -> Iterator[tuple[int, Array]]:
    """Each of the numbers once, from the smallest on, with its ascending positions among them."""
    order = np.argsort(numbers, kind="stable")
    cuts = np.flatnonzero(np.diff(numbers[order])) + 1
    for start, stop in pairwise([0, *cuts.tolist(), len(order)] if len(order) else []):
        yield int(numbers[order[start]]), order[start:stop]


def is_bool(value: Any) -> bool:
    """Whether it is a bool or an array of them, of Python, numpy or another library such as PyTorch."""
    return isinstance(value, bool) or str(getattr(value, "dtype", "")).endswith("bool")


def position_in(index: Any, length: int) -> int:
    if type(index) is not int and not isinstance(index, np.integer) and is_bool(index):
        raise TypeError(f"An index must be an integer, not the bool {index}. A mask has a bool for each element")
    position = operator.index(index)
    if not -length <= position < length:
        raise IndexError(f"index {position} is out of range for {length} elements")
    return position + length if position < 0 else position


def _array(name: str, value: Any, dtype: "DType | None" = None) -> Array:
    if type(value) is np.ndarray and (dtype is None or value.dtype == dtype) and value.dtype.kind not in "SUT":
        return value
    try:
        return to_array(list(value) if isinstance(value, tuple) else value, dtype)[0]
    except TypeMismatch as error:
        raise ValueError(f"{name}: {error}") from None


def _same(a: Any, b: Any) -> bool:
    if isinstance(a, Ragged) or isinstance(b, Ragged):
        return type(a) is type(b) and bool(a == b)
    return np.array_equal(a, b)
