"""Putting the elements of several chunks into one, each at its own place, with a single copy."""

from collections.abc import Sequence

import numpy as np

from snapshot_io._allocator import RECYCLER
from snapshot_io._kernels import compiled
from snapshot_io._types.columns import Chunk, Column, as_varlen, concatenate, take_column
from snapshot_io._types.containers import VarLen
from snapshot_io._types.dtypes import INT64, Array


def interleaved(chunks: Sequence[Chunk], places: Sequence[Array]) -> Chunk:
    """`places` has the positions in the result of each chunk's elements. Those of a single chunk must ascend."""
    if len(chunks) == 1:
        return chunks[0]
    size = sum(chunk.size for chunk in chunks)
    columns = zip(*(chunk.columns for chunk in chunks), strict=True)
    return Chunk(size, [_column(pieces, places, size) for pieces in columns])


def _column(pieces: Sequence[Column], places: Sequence[Array], size: int) -> Column:
    arrays = [piece for piece in pieces if isinstance(piece, np.ndarray)]
    if len(arrays) == len(pieces) and len({array.shape[1:] for array in arrays}) == 1:
        return _rows(arrays, places, size)
    varying = list(map(as_varlen, pieces))
    if compiled is not None and len({piece.shapes.shape[1] for piece in varying}) == 1:
        column = VarLen(varying[0].values, _rows([piece.shapes for piece in varying], places, size))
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


def _rows(arrays: Sequence[Array], places: Sequence[Array], size: int) -> Array:
    target = RECYCLER.empty((size, *arrays[0].shape[1:]), arrays[0].dtype)
    for array, own in zip(arrays, places, strict=True):
        if compiled is None or not compiled.scatter(target, own, array):
            target[own] = array
    return target
