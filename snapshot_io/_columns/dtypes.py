"""The dtypes that can be stored, their names and TensorFlow's codes, and the casts that change no value.

The subclasses of ndarray at the end carry what a dtype can't say, such as whether times had a zone.
"""

import functools
import operator
import re
import reprlib
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from snapshot_io._base.errors import Malformed, TypeMismatch, UnsupportedError

Array: TypeAlias = "np.ndarray[Any, np.dtype[Any]]"
DType: TypeAlias = "np.dtype[Any]"
BYTES = np.dtype(bytes)
STR = np.dtype(str)
INT64 = np.dtype(np.int64)
FLOAT64 = np.dtype(np.float64)
UINT8 = np.dtype(np.uint8)
EXACT_IN_FLOAT64 = 2**53  # A float64 holds every integer up to this size.
BYTES_TYPES = (bytes, bytearray, memoryview)
STRING_TYPES = (str, *BYTES_TYPES)


class Box(NamedTuple):
    """A Python class whose values are stored as bytes, and lie in object arrays."""

    name: str  # Of the dtype, and of the module.
    class_name: str
    to_bytes: Callable[[Any], bytes]
    from_bytes: Callable[[bytes], Any]  # It gives zero for no bytes, which is what lies in a batch's gaps.


def _decimal_bytes(value: Any) -> bytes:
    return str(value).encode()


def _decimal_from(stored: bytes) -> Any:
    import decimal

    try:
        return decimal.Decimal(stored.decode("ascii") or 0)
    except ArithmeticError:
        raise ValueError(f"{stored[:40]!r} is no Decimal") from None


def _uuid_from(stored: bytes) -> Any:
    import uuid

    return uuid.UUID(bytes=stored or bytes(16))


# Numpy has no dtype for these, so each is a structured one that nothing else would use.
BOXES: dict[DType, Box] = {
    np.dtype([(box.name, object)]): box
    for box in (
        Box("decimal", "Decimal", _decimal_bytes, _decimal_from),
        Box("uuid", "UUID", operator.attrgetter("bytes"), _uuid_from),
    )
}
_BOXED_BY_NAME = {name: dtype for dtype, box in BOXES.items() for name in (box.name, box.class_name)}

VARIANT_CODE = 21
_CODES = {
    "float32": 1, "float64": 2, "int32": 3, "uint8": 4, "int16": 5, "int8": 6, "bytes": 7, "complex64": 8,
    "int64": 9, "bool": 10, "uint16": 17, "complex128": 18, "float16": 19, "uint32": 22, "uint64": 23,
}  # fmt: skip
_ML_CODES = {
    "bfloat16": 14, "float8_e5m2": 24, "float8_e4m3fn": 25, "float8_e4m3fnuz": 26, "float8_e4m3b11fnuz": 27,
    "float8_e5m2fnuz": 28, "int4": 29, "uint4": 30, "int2": 31, "uint2": 32, "float4_e2m1fn": 33,
}  # fmt: skip
_QUANTIZED = {11: "int8", 12: "uint8", 13: "int32", 15: "int16", 16: "uint16"}
_NAMES = {code: name for name, code in (_CODES | _ML_CODES).items()} | _QUANTIZED
_TIME = re.compile(r"(datetime64|timedelta64)(\[([1-9]\d{0,8})?(Y|M|W|D|h|m|s|ms|us|ns|ps|fs|as)\])?")


def is_string(dtype: DType) -> bool:
    return dtype.kind in "SU"


def is_ml_dtype(dtype: DType) -> bool:
    return name_of(dtype) in _ML_CODES


def in_memory(dtype: DType) -> DType:
    """The dtype of the arrays that hold such values."""
    return np.dtype(object) if is_string(dtype) or dtype in BOXES else dtype


@functools.lru_cache(256)
def name_of(dtype: DType) -> str:
    if dtype in BOXES:
        return BOXES[dtype].name
    return {"S": "bytes", "U": "str"}.get(dtype.kind) or dtype.name


@functools.lru_cache(256)
def from_name(name: str) -> DType:
    if name in _BOXED_BY_NAME:
        return _BOXED_BY_NAME[name]
    if name in _ML_CODES:
        import ml_dtypes

        dtype: DType = np.dtype(getattr(ml_dtypes, name))
        return dtype
    if name in _CODES or name == "str" or _TIME.fullmatch(name):
        return np.dtype(name)
    raise UnsupportedError(
        f"The dtype {name!r} can't be stored. Use bool, an integer, float or complex type of TensorFlow's, "
        "datetime64, timedelta64, bytes, str, Decimal or UUID"
    )


def normalize(dtype: Any) -> DType:
    """The stored dtype for anything that names one: native byte order, and no width on strings."""
    if dtype is None:
        raise TypeError("dtype must be given")
    dtype = getattr(dtype, "as_numpy_dtype", dtype)
    if isinstance(dtype, type) and dtype.__module__ in _BOXED_BY_NAME:
        dtype = dtype.__name__
    if isinstance(dtype, str) and dtype in _BOXED_BY_NAME:
        return _BOXED_BY_NAME[dtype]
    if isinstance(dtype, str) and (dtype in _ML_CODES or dtype == "string"):
        return BYTES if dtype == "string" else from_name(dtype)
    resolved = np.dtype(dtype)
    return from_name({"O": "bytes", "T": "str"}.get(resolved.kind) or name_of(resolved))


def code_of(dtype: DType) -> int:
    """TensorFlow's DataType number. Times are stored as int64 and text as bytes."""
    name = {"M": "int64", "m": "int64", "U": "bytes"}.get(dtype.kind) or name_of(dtype)
    return _CODES.get(name) or _ML_CODES[name]


def from_code(code: int) -> "DType | None":
    return from_name(_NAMES[code]) if code in _NAMES else None


def largest_float(dtype: DType) -> float:
    import ml_dtypes

    finfo: Any = ml_dtypes.finfo
    return float(finfo(dtype).max)


def as_bytes(array: Array) -> Array:
    """A numeric array's bytes in C order, as a view where possible."""
    return np.ascontiguousarray(array).reshape(-1).view(UINT8)


def encode_text(text: str) -> bytes:
    # Lone surrogates occur in file names, and must come back.
    return text.encode("utf-8", "surrogatepass")


def decode_texts(stored: list[bytes]) -> list[str]:
    try:
        return [text.decode("utf-8", "surrogatepass") for text in stored]
    except UnicodeDecodeError:
        raise Malformed("a text is not UTF-8") from None


def numpy_dtype(dtype: DType) -> DType:
    """One of numpy's own that holds the same values."""
    if not is_ml_dtype(dtype):
        return dtype
    return np.dtype(np.int8 if "int" in name_of(dtype) else np.float32)


def in_numpy_dtype(array: Array) -> Array:
    """The same values in one of numpy's own dtypes, for code that doesn't know those of ml_dtypes."""
    return array.astype(numpy_dtype(array.dtype)) if is_ml_dtype(array.dtype) else array


def describe(value: Any) -> str:
    if isinstance(value, np.ndarray):
        return f"an array of {value.dtype} with shape {value.shape}" if value.ndim else describe(value.item())
    return "None" if value is None else f"{type(value).__name__} {reprlib.repr(value)}"


def expectation(dtype: "DType | None") -> str:
    return "an array, a number, bytes or str" if dtype is None else name_of(dtype)


def check_joined(part: Array, joined: DType, whole: str, advice: str) -> None:
    """Raise TypeMismatch unless `part` is unchanged in the dtype that a library chose for all parts of `whole`."""
    # The items of an object array are checked one by one, when it is taken for strings.
    if joined.kind == "O" and part.dtype.kind in "OSUT":
        return
    try:
        cast_exactly(part, joined)
    except TypeMismatch:
        raise TypeMismatch(
            f"got {whole} that mixes {part.dtype} values with others, and one array of {joined} would change them. "
            f"{advice}"
        ) from None


def cast_exactly(array: Array, dtype: DType) -> Array:
    """The same values in `dtype`, or TypeMismatch if any would change."""
    if array.dtype == dtype:
        return array
    if name_of(array.dtype) == name_of(dtype):
        return array.astype(dtype)
    if not array.size:
        return np.empty(array.shape, dtype)
    kinds = {array.dtype.kind, dtype.kind}
    if kinds & set("OSUT") or array.dtype.names or (kinds & set("mM") and len(kinds) > 1):
        raise TypeMismatch(f"expected {expectation(dtype)}, got {describe(array)}")
    try:
        with np.errstate(all="ignore"):
            cast, kept = _cast_times(array, dtype) if kinds & set("mM") else _cast_numbers(in_numpy_dtype(array), dtype)
    except (TypeError, ValueError, OverflowError):
        raise TypeMismatch(f"expected {expectation(dtype)}, got {describe(array)}") from None
    if not kept.all():
        raise TypeMismatch(
            f"expected {expectation(dtype)}, got the {array.dtype.name} value {array[~kept].flat[0]}, which it can't "
            "hold exactly. Cast it yourself, or give a spec with a wider dtype"
        )
    return cast


def loses_negative_zero(array: Array, dtype: DType) -> bool:
    """Whether a cast would turn a -0.0 into 0, which `cast_exactly` allows since the two are equal."""
    array, kind = in_numpy_dtype(array), numpy_dtype(dtype).kind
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
    result = in_numpy_dtype(cast).real
    # The way back hides a wrap between signed and unsigned, and a float that saturates at an integer's end.
    kept = (result.astype(array.dtype) == array) & ((result < 0) == (array < 0))
    for floats, integers in ((array, result), (result, array)):
        if floats.dtype.kind == "f" and integers.dtype.kind in "iu":
            wide, limits = floats.astype(np.float64), np.iinfo(integers.dtype)
            kept &= (wide >= float(limits.min)) & (wide < float(limits.max + 1))
    return cast, np.asarray(kept | ((result != result) & (array != array)))


class Times(np.ndarray[Any, Any]):
    """Times that are known to have had a zone, or to have had none."""

    is_zoned: bool

    def __getitem__(self, index: Any) -> Any:
        item = super().__getitem__(index)
        # A numpy scalar would forget.
        return item if isinstance(item, np.ndarray) else np.asarray(item).view(type(self))


class _ZonedTimes(Times):
    """Times that had a zone, as UTC instants."""

    is_zoned = True


class _NaiveTimes(Times):
    """Times that had no zone."""

    is_zoned = False


def with_zone(array: Array, is_zoned: bool | None) -> Array:
    if is_zoned is None or array.dtype.kind != "M":
        return array
    return array.view(_ZonedTimes if is_zoned else _NaiveTimes)


class JsonValues(np.ndarray[Any, Any]):
    """The values of a field that had a JsonSpec before it became an Arrow column."""


class UncutStrings(np.ndarray[Any, Any]):
    """The numbers of strings that still lie end to end. `stored` has their bytes, and the bounds of each."""

    stored: tuple[Array, Array]

    def __array_finalize__(self, source: Any) -> None:
        if isinstance(source, UncutStrings):
            self.stored = source.stored
