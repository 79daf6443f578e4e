"""Columns and chunks: one array for each of some consecutive elements, and the spec of such an array.

A column is an ndarray, or a VarLen if its shapes vary. On their way through the writer, its strings may still lie end
to end as JoinedStrings, which is how other formats have them and how blocks store them.

Inside a list or a nullable, each element has any number of a column's arrays. The column is then stored as up to three
pools, each with one flat array for every element: the arrays' ranks if those vary, their dimensions unless they are
scalars, and their items. That is the same at any depth of nesting.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, groupby
from typing import Any, NamedTuple, TypeAlias, cast

import numpy as np

from snapshot_io import _kernels
from snapshot_io._base.allocator import RECYCLER
from snapshot_io._base.arguments import integer
from snapshot_io._base.errors import CorruptSnapshotError, UnsupportedError
from snapshot_io._base.limits import MAX_RANK
from snapshot_io._columns import dtypes
from snapshot_io._columns.containers import VarLen, offsets_of, spread
from snapshot_io._columns.dtypes import BYTES, INT64, STR, Array, DType
from snapshot_io._kernels import compiled

Shape: TypeAlias = tuple[int | None, ...] | None
Column: TypeAlias = "Array | VarLen"
STRING_OVERHEAD = 8
# Above this many values a row, copying row by row beats building an index for every value.
_LONG_ROW = 48
_MAX_ITEMS = 2**58


def set_shape_and_dtype(spec: Any, shape: Iterable[int | None] | None, dtype: Any) -> None:
    if shape is not None:
        if not isinstance(shape, Iterable):
            raise TypeError(f"shape must be a sequence such as (3,) or (None, 3), not {shape!r}")
        shape = tuple(None if n is None else integer("a dimension (None if it varies)", n, 0, 2**62) for n in shape)
        if len(shape) > MAX_RANK:
            raise UnsupportedError(f"A rank of {len(shape)} is over the limit of {MAX_RANK}. Reshape the array")
    object.__setattr__(spec, "shape", shape)
    object.__setattr__(spec, "dtype", dtypes.normalize(dtype))


@dataclass(frozen=True, init=False)
class TensorSpec:
    """The spec of a field that is an array, a number or a string.

    Args:
        shape: The dimensions. One that is None varies between elements, and with a shape of None the rank does too.
        dtype: A numpy dtype or its name. For strings it is `bytes` or `str`.

    Raises:
        UnsupportedError: The dtype can't be stored.

    Example:
        >>> sio.write("a.snap", [[1, 2], [3]], spec=sio.TensorSpec((None,), "uint8"))[0]
        array([1, 2], dtype=uint8)
    """

    shape: Shape
    dtype: DType

    def __init__(self, shape: Iterable[int | None] | None, dtype: Any) -> None:
        set_shape_and_dtype(self, shape, dtype)

    def __repr__(self) -> str:
        return f"TensorSpec({self.shape}, {dtypes.name_of(self.dtype)!r})"


def is_fixed(shape: Shape) -> bool:
    return shape is not None and None not in shape


def fixed_bytes(spec: TensorSpec) -> int | None:
    """The size of every array of this spec, if that is one size."""
    shape: Any = spec.shape
    return math.prod(shape) * spec.dtype.itemsize if is_fixed(shape) and not dtypes.is_string(spec.dtype) else None


def shape_fits(shape: tuple[int | None, ...], expected: Shape) -> bool:
    if expected is None or shape == expected:
        return True
    return len(shape) == len(expected) and all(e is None or e == n for n, e in zip(shape, expected, strict=True))


def common_shape(a: Shape, b: Shape) -> Shape:
    if a is None or b is None or len(a) != len(b):
        return None
    return tuple(m if m == n else None for m, n in zip(a, b, strict=True))


class Chunk(NamedTuple):
    """Some elements, as columns."""

    size: int
    columns: list[Column]

    def cut(self, start: int, stop: int) -> "Chunk":
        if stop - start == self.size:
            return self
        return Chunk(stop - start, [column[start:stop] for column in self.columns])

    def take(self, rows: Array) -> "Chunk":
        return Chunk(len(rows), [take_column(column, rows) for column in self.columns])


def join_chunks(chunks: Sequence[Chunk]) -> Chunk:
    if len(chunks) == 1:
        return chunks[0]
    columns = zip(*(chunk.columns for chunk in chunks), strict=True)
    return Chunk(sum(chunk.size for chunk in chunks), [concatenate(pieces) for pieces in columns])


def empty_column(spec: TensorSpec) -> Column:
    dtype = dtypes.in_memory(spec.dtype)
    if is_fixed(spec.shape):
        return np.empty((0, *spec.shape), dtype)  # type: ignore[misc]
    return VarLen(np.empty(0, dtype), np.empty((0, len(spec.shape or ())), INT64))


def zero_column(spec: TensorSpec) -> Column:
    """One array of zeros or empty strings, with no items along any axis that varies."""
    shape = (1, *(size or 0 for size in spec.shape or ())) if spec.shape is not None else (1, 0)
    if not dtypes.is_string(spec.dtype):
        return np.zeros(shape, spec.dtype)
    return np.full(shape, "" if spec.dtype.kind == "U" else b"", object)


def with_values(column: Column, values: Array) -> Column:
    """The column with other items, as many as it has."""
    return VarLen(values, column.shapes, column.offsets) if isinstance(column, VarLen) else values.reshape(column.shape)


def cast_column(column: Column, dtype: DType) -> Column:
    """The column in a dtype that is known to hold its values."""
    values, dtype = flat_values(column), dtypes.in_memory(dtype)
    if values.dtype == dtype:
        return column
    if not values.size:
        return with_values(column, np.empty(0, dtype))
    if values.dtype.kind == "c" and dtype.kind != "c":
        values = values.real
    return with_values(column, dtypes.in_numpy_dtype(values).astype(dtype))


def flat_values(column: Column) -> Array:
    return column.values if isinstance(column, VarLen) else column.reshape(-1)


def with_objects(column: Any) -> Any:
    """A column or a batch's field, with an object for each string if those are still joined."""
    values = column.values if isinstance(column, VarLen) else column
    return with_values(column, np.asarray(values)) if isinstance(values, JoinedStrings) else column


def as_varlen(column: Column) -> VarLen:
    if isinstance(column, VarLen):
        return column
    shapes = np.empty((len(column), column.ndim - 1), INT64)
    shapes[:] = column.shape[1:]
    return VarLen(column.reshape(-1), shapes, np.arange(len(column) + 1) * math.prod(column.shape[1:]))


def from_shapes(values: Array, shapes: Sequence[tuple[int, ...]]) -> Column:
    """The column of arrays whose items lie end to end in `values`."""
    if shapes[0] == shapes[-1] and shapes.count(shapes[0]) == len(shapes):
        return values.reshape(len(shapes), *shapes[0])
    ranks = set(map(len, shapes))
    rank = max(ranks)
    if len(ranks) > 1:
        shapes = [shape + (-1,) * (rank - len(shape)) for shape in shapes]
    flat = np.fromiter(chain.from_iterable(shapes), INT64, len(shapes) * rank)
    return VarLen(values, flat.reshape(len(shapes), rank))


def stack(arrays: Sequence[Array]) -> Column:
    return from_shapes(np.concatenate([array.reshape(-1) for array in arrays]), [array.shape for array in arrays])


def object_array(items: Sequence[Any]) -> Array:
    return np.fromiter(items, object, len(items))


def common_shape_of(column: Column) -> Shape:
    """The narrowest shape that fits all the arrays of a column that isn't empty."""
    if not isinstance(column, VarLen):
        return tuple(column.shape[1:])
    return shape_fitting(column.shapes)


def shape_fitting(shapes: Array) -> Shape:
    """The narrowest shape that fits each row of a table of shapes, in which -1 pads those of a lower rank."""
    bounds = list(zip(shapes.min(axis=0).tolist(), shapes.max(axis=0).tolist(), strict=True))
    if any(low < 0 <= high for low, high in bounds):
        return None
    return tuple(low if low == high else None for low, high in bounds if low >= 0)


def densified(column: Column) -> Column:
    """The column as an ndarray, if its shapes agree."""
    if isinstance(column, VarLen) and len(column):
        shape: Any = common_shape_of(column)
        if is_fixed(shape):
            return column.values.reshape(len(column), *shape)
    return column


def encoded_strings(column: Column, dtype: DType) -> list[bytes]:
    items: list[Any] = flat_values(column).tolist()
    return list(map(dtypes.encode_text, items)) if dtype.kind == "U" else items


def row_sizes(column: Column) -> Array:
    """The bytes that each element counts for when blocks are cut."""
    rows = as_varlen(column)
    if rows.values.dtype != object:
        return np.diff(rows.offsets) * rows.values.itemsize
    if isinstance(strings := rows.values, JoinedStrings):
        return np.diff(strings.bounds[rows.offsets] + STRING_OVERHEAD * rows.offsets)
    lengths = np.fromiter(map(len, rows.values), INT64, len(rows.values))
    return np.diff(offsets_of(lengths + STRING_OVERHEAD)[rows.offsets])


def estimated_bytes(column: Column) -> int:
    """The size of a column's values. That of strings is judged by a few of them."""
    values = flat_values(column)
    if values.dtype != object:
        return int(values.nbytes)
    if isinstance(values, JoinedStrings):
        return len(values.joined())
    step = len(values) // 32 + 1
    return sum(map(len, values[::step])) * step


def concatenate(pieces: Sequence[Any]) -> Column:
    if all(type(piece) in (np.ndarray, JoinedStrings) and piece.shape[1:] == pieces[0].shape[1:] for piece in pieces):
        return concatenated(pieces)
    varying: list[VarLen] = []
    # Like arrays are joined first, since a rare key leaves long runs of empty ones.
    for shape, group in groupby(pieces, lambda piece: None if isinstance(piece, VarLen) else piece.shape[1:]):
        like = list(group)
        varying += map(as_varlen, like if shape is None or len(like) == 1 else [concatenated(like)])
    shapes = np.full((sum(map(len, varying)), max(piece.shapes.shape[1] for piece in varying)), -1, INT64)
    row = 0
    for piece in varying:
        shapes[row : row + len(piece), : piece.shapes.shape[1]] = piece.shapes
        row += len(piece)
    return VarLen(concatenated([piece.values for piece in varying]), shapes)


def take_column(column: Column, rows: Array) -> Column:
    if not isinstance(column, VarLen):
        return column.take(rows, axis=0)
    values, shapes = column.values, column.shapes.take(rows, axis=0)
    if _kernels.compiled is not None and values.dtype != object:
        starts, stops = column.offsets[rows], column.offsets[rows + 1]
        offsets = offsets_of(stops - starts)
        taken = np.empty(offsets[-1], values.dtype)
        if _kernels.compiled.scatter(taken, offsets[:-1], values, starts, stops):
            return VarLen(taken, shapes, offsets)
    if values.dtype == object or len(values) <= _LONG_ROW * len(column):
        items, offsets = spread(column.offsets, rows)
        return VarLen(values.take(items), shapes, offsets)
    data, width = dtypes.as_bytes(values).data, values.itemsize
    bounds = map(slice, (column.offsets[rows] * width).tolist(), (column.offsets[rows + 1] * width).tolist())
    return VarLen(np.frombuffer(bytearray().join(map(data.__getitem__, bounds)), values.dtype), shapes)


def interleaved(chunks: Sequence[Chunk], places: Sequence[Array]) -> Chunk:
    """`places` has the positions in the result of each chunk's elements. Those of a single chunk must ascend."""
    if len(chunks) == 1:
        return chunks[0]
    size = sum(chunk.size for chunk in chunks)
    columns = zip(*(chunk.columns for chunk in chunks), strict=True)
    return Chunk(size, [_interleaved_column(pieces, places, size) for pieces in columns])


def _interleaved_column(pieces: Sequence[Column], places: Sequence[Array], size: int) -> Column:
    arrays = [piece for piece in pieces if isinstance(piece, np.ndarray)]
    if len(arrays) == len(pieces) and len({array.shape[1:] for array in arrays}) == 1:
        return _interleaved_rows(arrays, places, size)
    varying = list(map(as_varlen, pieces))
    if compiled is not None and len({piece.shapes.shape[1] for piece in varying}) == 1:
        column = VarLen(varying[0].values, _interleaved_rows([piece.shapes for piece in varying], places, size))
        column.values = RECYCLER.empty((int(column.offsets[-1]),), column.values.dtype)
        pairs = zip(varying, places, strict=True)
        if all(
            compiled.scatter(column.values, column.offsets[own], piece.values, piece.offsets[:-1], piece.offsets[1:])
            for piece, own in pairs
        ):
            return column
    rows = np.empty(size, INT64)
    rows[np.concatenate(places)] = np.arange(size)
    return take_column(concatenate(pieces), rows)


def _interleaved_rows(arrays: Sequence[Array], places: Sequence[Array], size: int) -> Array:
    target = RECYCLER.empty((size, *arrays[0].shape[1:]), arrays[0].dtype)
    for array, own in zip(arrays, places, strict=True):
        if compiled is None or not compiled.scatter(target, own, array):
            target[own] = array
    return target


class JoinedStrings:
    """A stand-in for an array of str or bytes objects, which makes those only when they are asked for.

    String i is `data[bounds[i]:bounds[i + 1]]`. `data` is a contiguous vector of uint8 that nobody changes afterwards,
    `bounds` is int64 and never decreases, and text is valid UTF-8, apart from the lone surrogates that a str can have.
    None of that is checked here.
    """

    dtype = np.dtype(object)

    def __init__(self, data: Array, bounds: Array, is_text: bool, shape: tuple[int, ...] | None = None) -> None:
        self.data = data
        self.bounds = bounds
        self.is_text = is_text
        self.size = len(bounds) - 1
        self.shape = (self.size,) if shape is None else shape
        self.ndim = len(self.shape)

    @classmethod
    def of_lengths(cls, data: Array, lengths: Array, is_text: bool) -> "JoinedStrings":
        return cls(data, offsets_of(lengths), is_text)

    @property
    def spec_dtype(self) -> Any:
        return STR if self.is_text else BYTES

    def lengths(self) -> Array:
        """In bytes, as a vector."""
        return np.diff(self.bounds)

    def joined(self) -> Array:
        return self.data[self.bounds[0] : self.bounds[-1]]

    def __len__(self) -> int:
        return self.shape[0]

    def reshape(self, *shape: Any) -> Array:
        places = np.broadcast_to(False, self.size).reshape(*shape)
        if not places.ndim:
            return np.asarray(self).reshape(())
        return cast(Array, JoinedStrings(self.data, self.bounds, self.is_text, places.shape))

    def __getitem__(self, index: Any) -> Any:
        """Neighbours stay joined. Any other choice gives objects."""
        if isinstance(index, slice) and index.step is None:
            rows, width = range(len(self))[index], math.prod(self.shape[1:])
            bounds = self.bounds[rows.start * width : (rows.start + len(rows)) * width + 1]
            return JoinedStrings(self.data, bounds, self.is_text, (len(rows), *self.shape[1:]))
        numbers = np.arange(self.size).reshape(self.shape)[index]
        starts, stops = self.bounds[numbers.reshape(-1)], self.bounds[numbers.reshape(-1) + 1]
        if isinstance(index, np.ndarray) and len(starts) and numbers.ndim and np.array_equal(starts[1:], stops[:-1]):
            return JoinedStrings(self.data, np.append(starts, stops[-1]), self.is_text, numbers.shape)
        return self._objects(starts, stops).reshape(numbers.shape)[()]

    def take(self, rows: Array, axis: int = 0) -> Any:
        assert axis == 0
        return self[rows]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        objects = self._objects(self.bounds[:-1], self.bounds[1:]).reshape(self.shape)
        return objects if dtype is None else objects.astype(dtype, copy=False)

    def __iter__(self) -> Iterator[Any]:
        return iter(np.asarray(self))

    def tolist(self) -> Any:
        return np.asarray(self).tolist()

    def _objects(self, starts: Array, stops: Array) -> Array:
        if _kernels.compiled is not None:
            objects: Array = _kernels.compiled.cut_strings(self.data, starts, stops - starts, self.is_text)
            return objects
        pieces = map(self.data.data.__getitem__, map(slice, starts.tolist(), stops.tolist()))
        strings = (str(piece, "utf-8", "surrogatepass") for piece in pieces) if self.is_text else map(bytes, pieces)
        return np.fromiter(strings, object, len(starts))


def concatenated(pieces: Sequence[Any]) -> Array:
    """As `np.concatenate`, but strings that are all joined stay so."""
    if JoinedStrings not in map(type, pieces):
        return np.concatenate(pieces)
    filled = [piece for piece in pieces if piece.size]
    if set(map(type, filled)) != {JoinedStrings}:
        return np.concatenate(list(map(np.asarray, pieces)))
    data = np.concatenate([piece.joined() for piece in filled]) if len(filled) > 1 else filled[0].joined()
    lengths = np.concatenate([piece.lengths() for piece in filled])
    shape = (sum(map(len, pieces)), *filled[0].shape[1:])
    return JoinedStrings.of_lengths(data, lengths, filled[0].is_text).reshape(shape)


def inconsistent_pools(reason: str) -> CorruptSnapshotError:
    return CorruptSnapshotError(f"A stored list or nullable field is inconsistent: {reason}. Write the snapshot again.")


_NUMBERS = TensorSpec((None,), INT64)


def pool_specs(column: TensorSpec) -> list[TensorSpec]:
    items = TensorSpec((None,), column.dtype)
    if column.shape is None:
        return [_NUMBERS, _NUMBERS, items]
    return [_NUMBERS, items] if column.shape else [items]


def pool_of(flat: Array, bounds: Array) -> VarLen:
    """The column whose element i has `flat[bounds[i]:bounds[i + 1]]`."""
    return VarLen(flat, (bounds[1:] - bounds[:-1])[:, None], bounds)


def pooled(spec: TensorSpec, column: Column, offsets: Array) -> list[Column]:
    """The pools for elements that have the column's arrays between consecutive `offsets`."""
    if spec.shape == () and not isinstance(column, VarLen):
        return [pool_of(column.reshape(-1), offsets)]
    arrays = as_varlen(column)
    items = pool_of(arrays.values, arrays.offsets[offsets])
    if spec.shape == ():
        return [items]
    is_real = arrays.shapes >= 0
    dimensions = arrays.shapes[is_real]
    if spec.shape is not None:
        return [pool_of(dimensions, offsets * len(spec.shape)), items]
    ranks = is_real.sum(axis=1, dtype=INT64)
    return [pool_of(ranks, offsets), pool_of(dimensions, offsets_of(ranks)[offsets]), items]


def unpooled(spec: TensorSpec, flat_pools: Iterator[Array], count: int) -> Column:
    """The column of `count` arrays. It takes its own from the pools."""
    if spec.shape == ():
        return checked_pool(next(flat_pools), count)
    if spec.shape is None:
        shapes = _shapes_of_any_rank(checked_pool(next(flat_pools), count), next(flat_pools))
    else:
        shapes = _dimensions(next(flat_pools), count * len(spec.shape)).reshape(count, len(spec.shape))
        if count and not shape_fits(shape_fitting(shapes) or (), spec.shape):
            raise inconsistent_pools(f"an array doesn't have the shape {spec.shape}")
    # In floats first, since a product of forged dimensions could wrap around to look right.
    if np.maximum(shapes, 1).prod(axis=1, dtype=np.float64).sum() > _MAX_ITEMS:
        raise inconsistent_pools("an array claims an impossible shape")
    offsets = offsets_of(np.abs(shapes).prod(axis=1))
    return VarLen(checked_pool(next(flat_pools), int(offsets[-1])), shapes, offsets)


def checked_pool(pool: Array, length: int) -> Array:
    if len(pool) != length:
        raise inconsistent_pools(f"it has {len(pool)} items where its lengths call for {length}")
    return pool


def _dimensions(pool: Array, length: int) -> Array:
    if pool.min(initial=0) < 0:
        raise inconsistent_pools("a dimension is negative")
    return checked_pool(pool, length)


def _shapes_of_any_rank(ranks: Array, dimensions: Array) -> Array:
    width = int(ranks.max(initial=0))
    if ranks.min(initial=0) < 0 or width > MAX_RANK:
        raise inconsistent_pools("an array claims an impossible rank")
    shapes = np.full((len(ranks), width), -1, INT64)
    shapes[np.arange(width) < ranks[:, None]] = _dimensions(dimensions, int(ranks.sum()))
    return shapes
