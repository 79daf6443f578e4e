"""Changing an array's dtype only where no value changes, and the words for what didn't fit."""

import reprlib
from typing import Any

import numpy as np

from snapshot_io._errors import Misfit
from snapshot_io._types import dtypes
from snapshot_io._types.dtypes import INT64, Array, DType

BYTES_TYPES = (bytes, bytearray, memoryview)
STRING_TYPES = (str, *BYTES_TYPES)


def describe(value: Any) -> str:
    if isinstance(value, np.ndarray):
        return f"an array of {value.dtype} with shape {value.shape}" if value.ndim else describe(value.item())
    return "None" if value is None else f"{type(value).__name__} {reprlib.repr(value)}"


def expectation(dtype: "DType | None") -> str:
    return "an array, a number, bytes or str" if dtype is None else dtypes.name_of(dtype)


def check_joined(part: Array, joined: DType, whole: str, advice: str) -> None:
    """Raise Misfit unless `part` is unchanged in the dtype that a library has chosen for all the parts of `whole`."""
    # The items of an object array are checked one by one, when it is taken for strings.
    if joined.kind == "O" and part.dtype.kind in "OSUT":
        return
    try:
        cast_exactly(part, joined)
    except Misfit:
        raise Misfit(
            f"got {whole} that mixes {part.dtype} values with others, and one array of {joined} would change them. "
            f"{advice}"
        ) from None


def cast_exactly(array: Array, dtype: DType) -> Array:
    """The same values in `dtype`, or Misfit if any would change."""
    if array.dtype == dtype:
        return array
    if dtypes.name_of(array.dtype) == dtypes.name_of(dtype):
        return array.astype(dtype)
    if not array.size:
        return np.empty(array.shape, dtype)
    kinds = {array.dtype.kind, dtype.kind}
    if kinds & set("OSUT") or array.dtype.names or (kinds & set("mM") and len(kinds) > 1):
        raise Misfit(f"expected {expectation(dtype)}, got {describe(array)}")
    try:
        with np.errstate(all="ignore"):
            cast, kept = (
                _cast_times(array, dtype) if kinds & set("mM") else _cast_numbers(dtypes.in_numpy_dtype(array), dtype)
            )
    except (TypeError, ValueError, OverflowError):
        raise Misfit(f"expected {expectation(dtype)}, got {describe(array)}") from None
    if not kept.all():
        raise Misfit(
            f"expected {expectation(dtype)}, got the {array.dtype.name} value {array[~kept].flat[0]}, which it can't "
            "hold exactly. Cast it yourself, or give a spec with a wider dtype"
        )
    return cast


def loses_negative_zero(array: Array, dtype: DType) -> bool:
    """Whether a cast would turn a -0.0 into 0, which `cast_exactly` allows since the two are equal."""
    array, kind = dtypes.in_numpy_dtype(array), dtypes.numpy_dtype(dtype).kind
    parts = [array.real] if array.dtype.kind in "fc" and kind in "biu" else []
    if array.dtype.kind == "c" and kind != "c":
        parts.append(array.imag)
    return any((signs := np.signbit(part)).any() and (part[signs] == 0).any() for part in parts)


def _cast_times(array: Array, dtype: DType) -> tuple[Array, Array]:
    cast = array.astype(dtype, casting="same_kind")  # This refuses to turn a span of months into one of seconds.
    return cast, np.asarray((cast.astype(array.dtype).astype(INT64) == array.astype(INT64)) & (cast.dtype == dtype))


def _cast_numbers(array: Array, dtype: DType) -> tuple[Array, Array]:
    if array.dtype.kind == "c":
        real, real_kept = _cast_numbers(array.real, np.empty(0, dtype).real.dtype)
        if dtype.kind != "c":
            return real, np.asarray(real_kept & (array.imag == 0))
        return array.astype(dtype), np.asarray(real_kept & _cast_numbers(array.imag, real.dtype)[1])
    cast = array.astype(dtype)
    result = dtypes.in_numpy_dtype(cast).real
    # The way back hides a wrap between signed and unsigned, and a float that saturates at an integer's end.
    kept = (result.astype(array.dtype) == array) & ((result < 0) == (array < 0))
    for floats, integers in ((array, result), (result, array)):
        if floats.dtype.kind == "f" and integers.dtype.kind in "iu":
            wide, limits = floats.astype(np.float64), np.iinfo(integers.dtype)
            kept &= (wide >= float(limits.min)) & (wide < float(limits.max + 1))
    return cast, np.asarray(kept | ((result != result) & (array != array)))
