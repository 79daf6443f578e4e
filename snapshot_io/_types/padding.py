"""Making one array of values whose shapes vary."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from snapshot_io import _kernels
from snapshot_io._arguments import choice, integer
from snapshot_io._errors import Misfit
from snapshot_io._types import dtypes
from snapshot_io._types.casting import cast_exactly
from snapshot_io._types.dtypes import Array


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
    except Misfit as error:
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
    except Misfit:
        raise ValueError(
            f"dtype: {dtypes.name_of(dtype)} can't hold all these values of {values.dtype}. Choose a dtype that does"
        ) from None


def _copied_by_kernel(target: Array, places: Array, values: Array, starts: Array, counts: Array) -> bool:
    return _kernels.compiled is not None and _kernels.compiled.scatter(target, places, values, starts, starts + counts)


def _runs_of(values: Array, starts: Array, counts: Array) -> Array:
    """The `counts[i]` items from each `starts[i]` on, end to end."""
    places = counts.cumsum() - counts
    runs = np.empty((counts.sum(), *values.shape[1:]), values.dtype)
    if _copied_by_kernel(runs, places, values, starts, counts):
        return runs
    taken: Array = values.take(np.arange(len(runs)) + (starts - places).repeat(counts), axis=0)
    return taken


class Padding(NamedTuple):
    """How the first axis of each element gets one length. With no `length` that is the longest one's."""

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
            kept = _runs_of(values, lengths.cumsum() - (lengths if self.side == "right" else counts), counts)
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
