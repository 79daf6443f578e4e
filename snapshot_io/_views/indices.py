"""Checks on what users give as indices and masks."""

import operator
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from snapshot_io._order.base import Order, sliced
from snapshot_io._order.choices import chosen, masked
from snapshot_io._types.containers import is_bool, position_in
from snapshot_io._types.dtypes import Array


class _MaskLengthError(IndexError, ValueError):
    """It is a wrong index, as in numpy, and a wrong argument like those of the other views."""


def picks_several(index: Any) -> bool:
    if is_bool(index):
        return bool(getattr(index, "ndim", 0))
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
        if _has_bools([index.start, index.stop, index.step]):
            raise TypeError(f"The bounds of a slice must be integers, and a bool is none: {index}")
        return sliced(order, range(order.length)[index])
    if isinstance(index, range) and (
        not index or 0 <= min(index[0], index[-1]) <= max(index[0], index[-1]) < order.length
    ):
        return sliced(order, index)
    if np.ma.is_masked(index):
        raise TypeError("The indices or the mask have gaps. Say what those mean first, as in mask.filled(False)")
    values = np.asarray(index)
    items = index if isinstance(index, Sequence) else values if values.dtype == object else ()
    if values.ndim == 1 and values.dtype != bool and _has_bools(items):
        # Otherwise True would pass for the index 1.
        if other := next((type(item).__name__ for item in items if not is_bool(item)), None):
            raise TypeError(f"A mask may hold only True and False, but this also has values of type {other}")
        values = values.astype(bool)
    if values.dtype != bool:
        return chosen(order, checked_indices(values, order.length))
    if values.shape != (order.length,):
        raise _MaskLengthError(
            f"A mask needs one value for each of the {order.length} elements, but its shape is {values.shape}"
        )
    return masked(order, values)


def _has_bools(items: Iterable[Any]) -> bool:
    # A long list has few types. Only where those are arrays do their dtypes have to be looked at.
    kinds = {kind for kind in set(map(type, items)) if kind is not int and not issubclass(kind, np.integer)}
    return bool(kinds) and any(map(is_bool, items))


def checked_index(index: Any, length: int) -> int:
    try:
        return position_in(index, length)
    except TypeError:
        if is_bool(index):
            raise
        advice = "select() picks fields" if isinstance(index, str) else "several indices go in a list"
        raise TypeError(
            f"An index must be an integer, a slice, a list of integers or a mask, not {type(index).__name__}; {advice}"
        ) from None


def checked_indices(indices: Iterable[int], length: int) -> Array:
    if not isinstance(indices, Iterable):
        raise TypeError(f"take() needs a sequence of indices, not {indices!r}. For the first n elements use [:n]")
    items = indices if hasattr(indices, "__array__") else list(indices)
    if is_bool(items) or (isinstance(items, list) and _has_bools(items)):
        raise TypeError("indices must be integers, and a bool is none. For a mask, use snap[mask].to_numpy()")
    positions = np.asarray(items)
    if positions.shape == (0,):
        return np.empty(0, np.int64)
    if positions.dtype == object and positions.ndim == 1:
        positions = np.array([position_in(index, length) for index in positions])
    if positions.ndim != 1 or positions.dtype.kind not in "iu":
        raise TypeError(f"indices must be a flat sequence of integers, not {positions.dtype} in {positions.shape}")
    for extreme in (positions.min(), positions.max()):
        position_in(extreme, length)  # Raises if it is out of range.
    return positions.astype(np.int64) % length
