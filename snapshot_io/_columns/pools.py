"""Pools: the stored form of a column inside a list or a nullable, where each element has any number of its arrays.

A column becomes up to three pools, each with one flat array for every element: the arrays' ranks if those vary, their
dimensions unless they are scalars, and their items. That is the same at any depth of nesting.
"""

from collections.abc import Iterator

import numpy as np

from snapshot_io._base.errors import CorruptSnapshotError
from snapshot_io._base.limits import MAX_RANK
from snapshot_io._columns.columns import Column, TensorSpec, as_varlen, shape_fits, shape_fitting
from snapshot_io._columns.containers import VarLen, offsets_of
from snapshot_io._columns.dtypes import INT64, Array

_NUMBERS = TensorSpec((None,), INT64)
_MAX_ITEMS = 2**58


def inconsistent(reason: str) -> CorruptSnapshotError:
    return CorruptSnapshotError(f"A stored list or nullable field is inconsistent: {reason}. Write the snapshot again.")


def specs_for(column: TensorSpec) -> list[TensorSpec]:
    items = TensorSpec((None,), column.dtype)
    if column.shape is None:
        return [_NUMBERS, _NUMBERS, items]
    return [_NUMBERS, items] if column.shape else [items]


def grouped(flat: Array, bounds: Array) -> VarLen:
    """The column whose element i has `flat[bounds[i]:bounds[i + 1]]`."""
    return VarLen(flat, (bounds[1:] - bounds[:-1])[:, None], bounds)


def pooled(spec: TensorSpec, column: Column, offsets: Array) -> list[Column]:
    """The pools for elements that have the column's arrays between consecutive `offsets`."""
    if spec.shape == () and not isinstance(column, VarLen):
        return [grouped(column.reshape(-1), offsets)]
    arrays = as_varlen(column)
    items = grouped(arrays.values, arrays.offsets[offsets])
    if spec.shape == ():
        return [items]
    is_real = arrays.shapes >= 0
    dimensions = arrays.shapes[is_real]
    if spec.shape is not None:
        return [grouped(dimensions, offsets * len(spec.shape)), items]
    ranks = is_real.sum(axis=1, dtype=INT64)
    return [grouped(ranks, offsets), grouped(dimensions, offsets_of(ranks)[offsets]), items]


def unpooled(spec: TensorSpec, flat_pools: Iterator[Array], count: int) -> Column:
    """The column of `count` arrays. It takes its own from the pools."""
    if spec.shape == ():
        return of_length(next(flat_pools), count)
    if spec.shape is None:
        shapes = _shapes_of_any_rank(of_length(next(flat_pools), count), next(flat_pools))
    else:
        shapes = _dimensions(next(flat_pools), count * len(spec.shape)).reshape(count, len(spec.shape))
        if count and not shape_fits(shape_fitting(shapes) or (), spec.shape):
            raise inconsistent(f"an array doesn't have the shape {spec.shape}")
    # In floats first, since a product of forged dimensions could wrap around to look right.
    if np.maximum(shapes, 1).prod(axis=1, dtype=np.float64).sum() > _MAX_ITEMS:
        raise inconsistent("an array claims an impossible shape")
    offsets = offsets_of(np.abs(shapes).prod(axis=1))
    return VarLen(of_length(next(flat_pools), int(offsets[-1])), shapes, offsets)


def of_length(pool: Array, length: int) -> Array:
    if len(pool) != length:
        raise inconsistent(f"it has {len(pool)} items where its lengths call for {length}")
    return pool


def _dimensions(pool: Array, length: int) -> Array:
    if pool.min(initial=0) < 0:
        raise inconsistent("a dimension is negative")
    return of_length(pool, length)


def _shapes_of_any_rank(ranks: Array, dimensions: Array) -> Array:
    width = int(ranks.max(initial=0))
    if ranks.min(initial=0) < 0 or width > MAX_RANK:
        raise inconsistent("an array claims an impossible rank")
    shapes = np.full((len(ranks), width), -1, INT64)
    shapes[np.arange(width) < ranks[:, None]] = _dimensions(dimensions, int(ranks.sum()))
    return shapes
