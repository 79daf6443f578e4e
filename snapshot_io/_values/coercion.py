"""Turning what a user hands over into an array, never with loss."""

import reprlib
from typing import Any

import numpy as np

from snapshot_io._errors import Misfit, UnsupportedError
from snapshot_io._values import dtypes
from snapshot_io._values.dtypes import BYTES, INT64, STR, Array, DType

_EXACT_IN_FLOAT64 = 2**53
_BYTES_TYPES = (bytes, bytearray, memoryview)


def to_array(value: Any, dtype: "DType | None" = None) -> tuple[Array, DType]:
    """`value` as an array of `dtype`, or of its own dtype, and that dtype. Strings make an object array."""
    array = _as_array(value, dtype)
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


def describe(value: Any) -> str:
    if isinstance(value, np.ndarray):
        return f"an array of {value.dtype} with shape {value.shape}" if value.ndim else describe(value.item())
    return "None" if value is None else f"{type(value).__name__} {reprlib.repr(value)}"


def _expected(dtype: "DType | None") -> str:
    return "an array, a number, bytes or str" if dtype is None else dtypes.name_of(dtype)


def _as_array(value: Any, dtype: "DType | None") -> Array:
    if isinstance(value, (str, *_BYTES_TYPES)):
        array = np.empty((), object)
        array[()] = value
        return array
    if isinstance(value, np.ndarray | np.generic):
        if hasattr(value, "mask") and np.any(value.mask):
            raise Misfit("got a masked array, whose mask would be lost. Store its data and its mask as two fields")
        return np.asarray(value)
    if isinstance(value, list | int | float | complex):
        return _from_python(value, dtype)
    if not (hasattr(value, "__array__") or hasattr(value, "__array_interface__")):
        raise Misfit(f"expected {_expected(dtype)}, got {describe(value)}. Convert it first; nothing is pickled")
    try:
        array = _from_torch(value) if hasattr(value, "detach") else np.asarray(value)
        # TensorFlow's __array__ gives a string as fixed-width bytes, which drop NULs at the end.
        return np.array(value.numpy(), object) if array.dtype.kind == "S" and hasattr(value, "numpy") else array
    except (TypeError, ValueError, RuntimeError) as error:
        raise Misfit(f"got {type(value).__name__}, which gives no array: {error}") from error


def _from_torch(tensor: Any) -> Array:
    name = str(tensor.dtype).removeprefix("torch.")
    if not name.startswith(("bfloat16", "float8")):
        return np.asarray(tensor.detach())
    import torch

    bits = tensor.detach().view(torch.int16 if name == "bfloat16" else torch.uint8)
    return np.asarray(bits).view(dtypes.from_name(name))


def _from_python(value: Any, dtype: "DType | None") -> Array:
    """Numpy guesses a dtype for Python values, and the guess can round integers or turn numbers into text."""
    first = value
    while isinstance(first, list) and first:
        first = first[0]
    try:
        array = np.array(value, object if isinstance(first, (str, *_BYTES_TYPES)) else None)
    except (ValueError, TypeError, RuntimeError) as error:
        raise Misfit(
            f"got {describe(value)}, which makes no array ({error}). For rows of different lengths use Ragged"
        ) from None
    kind = array.dtype.kind
    if kind in "SUT":
        return np.array(value, object)
    if isinstance(first, int) and (kind == "O" or array.dtype == np.uint64):
        return _from_large_numbers(value, INT64 if dtype is None else dtype)
    if isinstance(value, list) and array.dtype in (np.float64, np.complex128):
        magnitudes = np.abs(array.real)
        if (np.isfinite(magnitudes) & (magnitudes >= _EXACT_IN_FLOAT64)).any():
            integers = all(isinstance(item, int) for item in np.array(value, object).flat)
            return _from_large_numbers(value, dtype if dtype is not None else INT64 if integers else array.dtype)
    return array


def _from_large_numbers(value: Any, dtype: DType) -> Array:
    boxed = np.array(value, object)
    exact = [item.item() if isinstance(item, np.generic) else item for item in boxed.flat]
    try:
        with np.errstate(all="ignore"):
            array = np.array(exact, dtype)
        if all(a == b or (a != a and b != b) for a, b in zip(array.tolist(), exact, strict=True)):
            return array.reshape(boxed.shape)
    except (OverflowError, TypeError, ValueError):
        pass
    raise Misfit(f"expected {_expected(dtype)}, got {describe(value)}, which it can't hold exactly")


def _as_strings(array: Array, dtype: "DType | None") -> tuple[Array, DType]:
    items = array.reshape(-1).tolist()
    if dtype is None:
        dtype = STR if array.dtype.kind in "UT" or (items and isinstance(items[0], str)) else BYTES
        expected = "an array of numbers, of bytes or of str"
    else:
        expected = _expected(dtype)
    allowed: tuple[type, ...] = {"U": (str,), "S": _BYTES_TYPES}.get(dtype.kind, ())
    kinds = set(map(type, items))
    for kind in kinds:
        if not issubclass(kind, allowed):
            raise Misfit(f"expected {expected}, got {describe(next(i for i in items if type(i) is kind))}")
    if dtype.kind == "S" and kinds != {bytes}:
        items = list(map(bytes, items))
    strings = np.empty(len(items), dtypes.in_memory(dtype))
    strings[:] = items
    return strings.reshape(array.shape), dtype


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
        raise Misfit(f"expected {_expected(dtype)}, got {describe(array)}")
    try:
        with np.errstate(all="ignore"):
            cast, kept = (
                _cast_times(array, dtype) if kinds & set("mM") else _cast_numbers(dtypes.in_numpy_dtype(array), dtype)
            )
    except (TypeError, ValueError, OverflowError):
        raise Misfit(f"expected {_expected(dtype)}, got {describe(array)}") from None
    if not kept.all():
        raise Misfit(
            f"expected {_expected(dtype)}, got the {array.dtype.name} value {array[~kept].flat[0]}, which it can't "
            "hold exactly. Cast it yourself, or give a spec with a wider dtype"
        )
    return cast


def _cast_times(array: Array, dtype: DType) -> tuple[Array, Array]:
    cast = array.astype(dtype)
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
