"""Checks on what users give as indices and masks."""

import operator
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from snapshot_io._order.base import Order, sliced
from snapshot_io._order.choices import chosen, masked
from snapshot_io._types.containers import position_in
from snapshot_io._types.dtypes import Array

_FLAGS = {bool, np.bool_}


class _MaskLengthError(IndexError, ValueError):
    """It is a wrong index, as in numpy, and a wrong argument like those of the other views."""


def picks_several(index: Any) -> bool:
    try:
        # This goes first because PyTorch lets a tensor of one value stand for an integer, whatever its shape.
        operator.index(index)
    except TypeError:
        if isinstance(index, slice | Sequence):
            return not isinstance(index, str | bytes | bytearray | tuple)
        return hasattr(index, "__array__") and np.ndim(index) > 0
    return False


def picked(order: Order, index: Any) -> Order:
    """The order for a slice, a sequence of indices or a mask."""
    if isinstance(index, slice):
        return sliced(order, range(order.length)[index])
    if isinstance(index, range) and (
        not index or 0 <= min(index[0], index[-1]) <= max(index[0], index[-1]) < order.length
    ):
        return sliced(order, index)
    if np.ma.is_masked(index):
        raise TypeError("The indices or the mask have gaps. Say what those mean first, as in mask.filled(False)")
    values = np.asarray(index)
    if values.ndim == 1 and (values.dtype == object or isinstance(index, list)):
        # Otherwise True would pass for the index 1.
        types = set(map(type, index if isinstance(index, list) else values))
        if types & _FLAGS and (others := sorted(kind.__name__ for kind in types - _FLAGS)):
            raise TypeError(f"A mask may hold only True and False, but this also has values of type {others[0]}")
        values = values.astype(bool) if types & _FLAGS else values
    if values.dtype != bool:
        return chosen(order, checked_indices(values, order.length))
    if values.shape != (order.length,):
        raise _MaskLengthError(
            f"A mask needs one value for each of the {order.length} elements, but its shape is {values.shape}"
        )
    return masked(order, values)


def checked_index(index: Any, length: int) -> int:
    try:
        return position_in(index, length)
    except TypeError:
        advice = "select() picks fields" if isinstance(index, str) else "several indices go in a list"
        raise TypeError(
            f"An index must be an integer, a slice, a list of integers or a mask, not {type(index).__name__}; {advice}"
        ) from None


def checked_indices(indices: Iterable[int], length: int) -> Array:
    if not isinstance(indices, Iterable):
        raise TypeError(f"take() needs a sequence of indices, not {indices!r}. For the first n elements use [:n]")
    positions = np.asarray(indices if hasattr(indices, "__array__") else list(indices))
    if positions.shape == (0,):
        return np.empty(0, np.int64)
    if positions.dtype == object and positions.ndim == 1:
        positions = np.array([position_in(index, length) for index in positions])
    if positions.ndim != 1 or positions.dtype.kind not in "iu":
        raise TypeError(f"indices must be a flat sequence of integers, not {positions.dtype} in {positions.shape}")
    for extreme in (positions.min(), positions.max()):
        position_in(extreme, length)  # Raises if it is out of range.
    return positions.astype(np.int64) % length
