"""Strings that lie end to end, as other formats have them and as blocks store them, on their way through the writer."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, cast

import numpy as np

from snapshot_io import _kernels
from snapshot_io._columns.dtypes import BYTES, INT64, STR, Array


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
        bounds = np.zeros(len(lengths) + 1, INT64)
        np.cumsum(lengths, out=bounds[1:])
        return cls(data, bounds, is_text)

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
