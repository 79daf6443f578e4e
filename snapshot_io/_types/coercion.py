"""Turning what a user hands over into an array, never with loss."""

import functools
from typing import Any

import numpy as np

from snapshot_io._errors import Misfit, UnsupportedError
from snapshot_io._types import dtypes, scalars
from snapshot_io._types.casting import BYTES_TYPES, STRING_TYPES, cast_exactly, describe, expectation
from snapshot_io._types.dtypes import BYTES, STR, Array, DType
from snapshot_io._types.foreign import from_array_like, offers_array, refuse_if_known
from snapshot_io._types.libraries import is_from
from snapshot_io._types.lists import from_list, from_plain

_normalized = functools.lru_cache(256)(dtypes.normalize)


def to_array(value: Any, dtype: "DType | None" = None) -> tuple[Array, DType]:
    """`value` as an array of `dtype`, or of its own dtype, and that dtype. Strings make an object array."""
    array = value if type(value) is np.ndarray else _as_array(value, dtype)
    if array.dtype.kind in "OSUT":
        return _as_strings(array, dtype)
    if dtype is None:
        try:
            dtype = _normalized(array.dtype)
        except UnsupportedError as error:
            raise Misfit(f"got {describe(array)}. {error}") from None
    if not array.size and dtypes.in_memory(dtype).kind == "O":
        return np.empty(array.shape, object), dtype
    return cast_exactly(array, dtype), dtype


def to_rounded_array(value: Any, dtype: DType) -> tuple[Array, DType]:
    """Like `to_array`, but floats may round to a narrower float type. They may not leave its range."""
    try:
        return to_array(value, dtype)
    except Misfit:
        floats = dtypes.in_numpy_dtype(to_array(value)[0])
        kinds = floats.dtype.kind + dtypes.numpy_dtype(dtype).kind
        if kinds not in ("ff", "fc", "cc"):
            raise
    with np.errstate(all="ignore"):
        rounded = floats.astype(dtype)
        parts = [floats.real, floats.imag] if floats.dtype.kind == "c" else [floats]
        # Some narrow types have no infinity, and turn what is too large into their largest value or a NaN.
        too_large = np.any([np.abs(part) > dtypes.largest_float(dtype) for part in parts], axis=0) & np.isfinite(floats)
        result = dtypes.in_numpy_dtype(rounded)
        changed = too_large | (np.isnan(result) != np.isnan(floats)) | (np.isinf(result) != np.isinf(floats))
    if changed.any():
        raise Misfit(f"expected {expectation(dtype)}, got {floats[changed].flat[0]}, which is outside its range")
    return rounded, dtype


def _as_array(value: Any, dtype: "DType | None") -> Array:
    if isinstance(value, list):
        return from_list(value, dtype)
    if isinstance(value, scalars.CONVERTED_TYPES):
        value = scalars.converted(value)
    if isinstance(value, STRING_TYPES) or _box_of(value) is not None:
        array = np.empty((), object)
        array[()] = value
        return array
    if isinstance(value, np.generic):
        return np.asarray(value)
    if isinstance(value, int | float | complex):
        return from_plain(value, dtype)
    if offers_array(value):
        return from_array_like(value)
    refuse_if_known(value)
    raise Misfit(f"expected {expectation(dtype)}, got {describe(value)}. Convert it first; nothing is pickled")


def _box_of(value: Any) -> "DType | None":
    return next((dtype for dtype, box in dtypes.BOXES.items() if is_from(box.name, value, box.class_name)), None)


def _as_boxed(array: Array, dtype: DType) -> tuple[Array, DType]:
    for item in {type(item): item for item in array.flat}.values():
        if _box_of(item) is not dtype:
            raise Misfit(f"expected {expectation(dtype)}, got {describe(item)}")
    return array.astype(object), dtype


def _as_strings(array: Array, dtype: "DType | None") -> tuple[Array, DType]:
    items = array.reshape(-1).tolist()
    if items and not isinstance(items[0], STRING_TYPES):
        boxed = _box_of(items[0])
        if boxed is not None and (dtype is None or dtype == boxed):
            return _as_boxed(array, boxed)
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
    elif array.dtype == object and type(array) is np.ndarray and dtypes.is_string(dtype):
        return array.copy(), dtype
    strings = np.empty(len(items), dtypes.in_memory(dtype))
    strings[:] = items
    return strings.reshape(array.shape), dtype
