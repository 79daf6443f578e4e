"""Turning what a user hands over into an array, never with loss."""

from collections.abc import Callable
from typing import Any

import numpy as np

from snapshot_io._errors import Misfit, UnsupportedError
from snapshot_io._types import dtypes
from snapshot_io._types.casting import BYTES_TYPES, STRING_TYPES, cast_exactly, describe, expectation
from snapshot_io._types.dtypes import BYTES, STR, Array, DType
from snapshot_io._types.foreign import from_array_like, offers_array, refuse_if_known, warn_of_palette
from snapshot_io._types.lists import from_list, from_plain


def to_array(
    value: Any, dtype: "DType | None" = None, on_palette: Callable[[], None] = warn_of_palette
) -> tuple[Array, DType]:
    """`value` as an array of `dtype`, or of its own dtype, and that dtype. Strings make an object array."""
    array = value if type(value) is np.ndarray else _as_array(value, dtype, on_palette)
    if array.dtype.kind in "OSUT":
        return _as_strings(array, dtype)
    if dtype is None:
        try:
            dtype = dtypes.normalize(array.dtype)
        except UnsupportedError as error:
            raise Misfit(f"got {describe(array)}. {error}") from None
    if dtypes.is_string(dtype) and not array.size:
        return np.empty(array.shape, object), dtype
    return cast_exactly(array, dtype), dtype


def _as_array(value: Any, dtype: "DType | None", on_palette: Callable[[], None]) -> Array:
    if isinstance(value, list):
        return from_list(value, dtype, on_palette)
    if isinstance(value, STRING_TYPES):
        array = np.empty((), object)
        array[()] = value
        return array
    if isinstance(value, np.generic):
        return np.asarray(value)
    if isinstance(value, int | float | complex):
        return from_plain(value, dtype)
    if offers_array(value):
        return from_array_like(value, on_palette)
    refuse_if_known(value)
    raise Misfit(f"expected {expectation(dtype)}, got {describe(value)}. Convert it first; nothing is pickled")


def _as_strings(array: Array, dtype: "DType | None") -> tuple[Array, DType]:
    items = array.reshape(-1).tolist()
    if dtype is None:
        dtype = STR if array.dtype.kind in "UT" or (items and isinstance(items[0], str)) else BYTES
        expected = "an array of numbers, of bytes or of str"
    else:
        expected = expectation(dtype)
    allowed: tuple[type, ...] = {"U": (str,), "S": BYTES_TYPES}.get(dtype.kind, ())
    kinds = set(map(type, items))
    for kind in kinds:
        if not issubclass(kind, allowed):
            raise Misfit(f"expected {expected}, got {describe(next(i for i in items if type(i) is kind))}")
    if dtype.kind == "S" and kinds != {bytes}:
        items = list(map(bytes, items))
    strings = np.empty(len(items), dtypes.in_memory(dtype))
    strings[:] = items
    return strings.reshape(array.shape), dtype
