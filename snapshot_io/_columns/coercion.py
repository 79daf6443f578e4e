"""Coercion of a user's value into an array, never with loss: scalars, lists, and objects that offer an array."""

import datetime
import functools
import os
import struct
from collections import defaultdict, deque
from functools import reduce
from operator import attrgetter, iadd
from typing import Any

import numpy as np

from snapshot_io._base.errors import TypeMismatch, UnsupportedError
from snapshot_io._columns import dtypes, nests
from snapshot_io._columns.dtypes import (
    BYTES,
    BYTES_TYPES,
    EXACT_IN_FLOAT64,
    FLOAT64,
    INT64,
    STR,
    STRING_TYPES,
    Array,
    DType,
    Times,
    cast_exactly,
    check_joined,
    describe,
    expectation,
)
from snapshot_io._columns.libraries import from_tabular, is_frame, is_from, named_columns

_EPOCH = datetime.datetime(1970, 1, 1)
_UTC_EPOCH = _EPOCH.replace(tzinfo=datetime.timezone.utc)
_MICROSECOND = datetime.timedelta(microseconds=1)
_CONVERTED_TYPES = (datetime.date, datetime.timedelta, os.PathLike)
TIME_OF_DAY = "No dtype holds a time of day. Store it as text, or as the timedelta since midnight"
_INTERFACE = "__array_interface__"
_AS_SPARSE = "It is stored as a Sparse, and an array is needed here. Make it dense"
_AS_RAGGED = "It is stored as a Ragged, and an array is needed here. Pad it"
# The modes whose channels anyone would guess from the array's shape. The 16-bit ones have ";16" and more after "I".
_PLAIN_MODES = ("1", "L", "LA", "RGB", "RGBA", "I", "F")
_EXIF_ORIENTATION = 0x0112
_MPO_ENTRIES = 0xB002
_MAX_DEPTH = 64  # Numpy's limit on axes.
_PACKED = {int: ("q", INT64), float: ("d", FLOAT64), bool: ("?", np.dtype(bool))}
_PLAIN = frozenset({bool, int, float, complex, str, bytes})
_LEVELS = frozenset({list, tuple})
_dtype_of = attrgetter("dtype")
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
            raise TypeMismatch(f"got {describe(array)}. {error}") from None
    if not array.size and dtypes.in_memory(dtype).kind == "O":
        return np.empty(array.shape, object), dtype
    return cast_exactly(array, dtype), dtype


def to_rounded_array(value: Any, dtype: DType) -> tuple[Array, DType]:
    """Like `to_array`, but floats may round to a narrower float type. They may not leave its range."""
    try:
        return to_array(value, dtype)
    except TypeMismatch:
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
        raise TypeMismatch(f"expected {expectation(dtype)}, got {floats[changed].flat[0]}, which is outside its range")
    return rounded, dtype


def _as_array(value: Any, dtype: "DType | None") -> Array:
    if isinstance(value, list):
        return from_list(value, dtype)
    if isinstance(value, _CONVERTED_TYPES):
        value = converted(value)
    if isinstance(value, STRING_TYPES) or _box_of(value) is not None:
        array = np.empty((), object)
        array[()] = value
        return array
    if isinstance(value, np.generic):
        return np.asarray(value)
    if isinstance(value, int | float | complex):
        return _from_plain(value, dtype)
    if offers_array(value):
        return _from_array_like(value)
    _refuse_if_known(value)
    raise TypeMismatch(f"expected {expectation(dtype)}, got {describe(value)}. Convert it first; nothing is pickled")


def _box_of(value: Any) -> "DType | None":
    return next((dtype for dtype, box in dtypes.BOXES.items() if is_from(box.name, value, box.class_name)), None)


def _as_boxed(array: Array, dtype: DType) -> tuple[Array, DType]:
    for item in {type(item): item for item in array.flat}.values():
        if _box_of(item) is not dtype:
            raise TypeMismatch(f"expected {expectation(dtype)}, got {describe(item)}")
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
            raise TypeMismatch(f"expected {expected}, got {describe(next(i for i in items if type(i) is kind))}")
    if dtype.kind == "S" and kinds != {bytes}:
        items = list(map(bytes, items))
    elif array.dtype == object and type(array) is np.ndarray and dtypes.is_string(dtype):
        return array.copy(), dtype
    strings = np.empty(len(items), dtypes.in_memory(dtype))
    strings[:] = items
    return strings.reshape(array.shape), dtype


def is_missing(value: Any) -> bool:
    """None, and what pandas and numpy put in its place."""
    if value is None:
        return True
    kind: type = type(value)
    if not _may_be_missing(kind):
        return False
    if isinstance(value, np.ndarray):
        return not value.ndim and not value.dtype.names and bool(np.ma.is_masked(value))
    return True


@functools.lru_cache(1024)
def _may_be_missing(kind: type) -> bool:
    names = ("NAType", "NaTType", "MaskedConstant", "MaskedArray")
    return kind.__name__ in names and kind.__module__.startswith(("pandas", "numpy"))


def converted(value: Any) -> Any:
    """A value of one of the _CONVERTED_TYPES as a numpy scalar or a string."""
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    if is_missing(value):
        raise TypeMismatch("got pandas' NaT, which is a missing value")
    if is_from("pandas", value, "Timestamp", "Timedelta"):
        return value.to_numpy()
    if isinstance(value, datetime.datetime):
        epoch = _EPOCH if value.utcoffset() is None else _UTC_EPOCH
        return np.datetime64((value - epoch) // _MICROSECOND, "us")
    if isinstance(value, datetime.date):
        return np.datetime64(value, "D")
    microseconds = value // _MICROSECOND
    if abs(microseconds) >= 2**63:
        raise TypeMismatch(f"got {value!r}, which is too long for a timedelta64 of microseconds")
    return np.timedelta64(microseconds, "us")


def is_zoned(value: Any) -> bool | None:
    """Whether the times in a value have a zone. None if it doesn't say, as numpy's own times don't."""
    if isinstance(value, datetime.date):
        return isinstance(value, datetime.datetime) and value.utcoffset() is not None
    if isinstance(value, np.ndarray | np.generic):
        return value.is_zoned if isinstance(value, Times) else None
    if not isinstance(value, list | tuple | deque):
        return _is_column_zoned(value)
    found = set(map(is_zoned, value)) - {None}
    if len(found) > 1:
        raise TypeMismatch("got a list of times with and without a time zone. Give all of them a zone, or none")
    return found.pop() if found else None


def _is_column_zoned(column: Any) -> bool | None:
    if is_from("pyarrow", column, "Array", "ChunkedArray"):
        return _is_arrow_zoned(column.type)
    dtype: Any = getattr(column, "dtype", None)
    if is_from("polars", column, "Series"):
        while hasattr(dtype, "inner"):
            dtype = dtype.inner
        return getattr(dtype, "time_zone", None) is not None
    if not type(column).__module__.startswith("pandas") or dtype is None:
        return None
    if hasattr(dtype, "pyarrow_dtype"):
        return _is_arrow_zoned(dtype.pyarrow_dtype)
    return getattr(dtype.categories.dtype if hasattr(dtype, "categories") else dtype, "tz", None) is not None


def _is_arrow_zoned(kind: Any) -> bool:
    return getattr(getattr(kind, "value_type", kind), "tz", None) is not None


def offers_array(value: Any) -> bool:
    # An image's interface is a property that copies the pixels, so the class is asked first.
    return hasattr(value, "__array__") or hasattr(type(value), _INTERFACE) or hasattr(value, _INTERFACE)


def _refuse_if_known(value: Any) -> None:
    """Raise TypeMismatch, with advice, for the values of well-known libraries that offer no array."""
    if is_from("scipy.sparse", value, "sparray", "spmatrix"):
        raise TypeMismatch(f"got scipy's {type(value).__name__}. {_AS_SPARSE}")
    if is_from("tensorflow", value, "SparseTensor"):
        raise TypeMismatch(f"got TensorFlow's SparseTensor. {_AS_SPARSE}")
    if is_from("tensorflow", value, "RaggedTensor"):
        raise TypeMismatch(f"got TensorFlow's RaggedTensor. {_AS_RAGGED}")
    if isinstance(value, datetime.time):
        raise TypeMismatch(f"got the time {value}. {TIME_OF_DAY}")
    if is_from("pyarrow", value, "Scalar"):
        raise TypeMismatch(
            f"got Arrow's {type(value).__name__}. Convert it with as_py(), or its array with to_pylist()"
        )


def _from_array_like(value: Any) -> Array:
    if isinstance(value, np.ndarray | np.generic):
        return _unmasked(value)
    try:
        if is_from("torch", value, "Tensor"):
            return _from_torch(value)
        if is_from("PIL.Image", value, "Image"):
            return _from_image(value)
        if (array := from_tabular(value)) is not None:
            return array
        array = _unmasked(np.asanyarray(value.detach() if hasattr(value, "detach") else value))
        # TensorFlow's __array__ gives a string as fixed-width bytes, which drop NULs at the end.
        return np.array(value.numpy(), object) if array.dtype.kind == "S" and hasattr(value, "numpy") else array
    except (TypeError, ValueError, RuntimeError, OverflowError) as error:
        raise TypeMismatch(f"got {type(value).__name__}, which gives no array: {error}") from error


def _unmasked(array: Any) -> Array:
    # Structured arrays are refused for their dtype.
    if hasattr(array, "mask") and not array.dtype.names and np.any(array.mask):
        raise TypeMismatch("got a masked array, whose mask one array would lose. Fill its gaps first")
    return np.asarray(array)


def _from_image(image: Any) -> Array:
    if image.mode.partition(";")[0] not in _PLAIN_MODES:
        lost, kept = ("palette", "indices, as in a mask") if image.mode in ("P", "PA") else ("colour space", "channels")
        raise TypeMismatch(
            f'got an image of mode {image.mode}, whose {lost} an array would lose. Pass image.convert("RGB") or "RGBA" '
            f"for the colours, or np.asarray(image) for the {kept}"
        )
    if _has_further_pages(image):
        raise TypeMismatch(
            f"got an image with {image.n_frames} pages or frames, and an array would keep only the first. Pass "
            "PIL.ImageSequence.all_frames(image) for all of them, or image.copy() for the current one"
        )
    # Pillow turns a TIFF as it loads it. An image that was made in memory has no EXIF data to look for.
    may_need_turning = image.format != "TIFF" and (image.format or image.info)
    if may_need_turning and image.getexif().get(_EXIF_ORIENTATION) in range(2, 9):
        # An image that was made from another keeps the tag, even if its maker has turned it.
        if image.format is None:
            raise TypeMismatch(
                "got an edited image whose EXIF data says to turn it, which may have been done. Call "
                "PIL.ImageOps.exif_transpose(image) right after opening it, or pass np.asarray(image) as it is"
            )
        from PIL import ImageOps

        image = ImageOps.exif_transpose(image)
    return np.asarray(image)


def _has_further_pages(image: Any) -> bool:
    if not getattr(image, "is_animated", False):
        return False
    # Many cameras add previews to a JPEG.
    others = image.mpinfo[_MPO_ENTRIES][1:] if image.format == "MPO" else None
    return others is None or not all("Thumbnail" in entry["Attribute"]["MPType"] for entry in others)


def _from_torch(tensor: Any) -> Array:
    import torch

    if tensor.is_nested:
        raise TypeMismatch(f"got a nested tensor. {_AS_RAGGED}")
    if tensor.layout != torch.strided:
        raise TypeMismatch(f"got a tensor with the layout {tensor.layout}. {_AS_SPARSE}")
    if tensor.is_quantized:
        raise TypeMismatch("got a quantized tensor. Pass dequantize(), or int_repr() with the scale and the zero point")
    if tensor.requires_grad or tensor.is_conj() or tensor.is_neg():
        tensor = tensor.detach().resolve_conj().resolve_neg()
    name = str(tensor.dtype).removeprefix("torch.")
    if not name.startswith(("bfloat16", "float8")):
        return np.asarray(tensor.numpy())
    bits = tensor.view(torch.int16 if name == "bfloat16" else torch.uint8)
    return np.asarray(bits).view(dtypes.from_name(name))


def from_list(value: list[Any], dtype: "DType | None") -> Array:
    """`dtype` is the one that is wanted in the end, if any."""
    items, kinds, shape = _innermost(value)
    if (array := _from_one_kind(items, kinds)) is not None:
        return array if items is value else array.reshape(shape)
    if kinds <= _PLAIN or (kinds == {np.ndarray} and len(set(map(_dtype_of, items))) == 1):
        return _from_plain(value, dtype)
    return _from_mixed(value, dtype)


def _innermost(value: list[Any]) -> tuple[list[Any], set[type], list[int]]:
    """The items below all the levels of equally long lists and tuples, their types, and the shape of those levels."""
    items, kinds, shape = value, set(map(type, value)), [len(value)]
    while items and kinds <= _LEVELS and len(set(map(len, items))) == 1 and len(shape) < _MAX_DEPTH:
        shape.append(len(items[0]))
        items = reduce(iadd, items, [])
        kinds = set(map(type, items))
    return items, kinds, shape


def _from_one_kind(items: list[Any], kinds: set[type]) -> "Array | None":
    """The common cases. Not having to guess a dtype wins back the time that finding the items' types took."""
    if kinds == {int, float}:
        array = _packed(items, "d", FLOAT64)
        return array if array is not None and np.abs(array).max() < EXACT_IN_FLOAT64 else None
    if len(kinds) != 1:
        return None
    (kind,) = kinds
    if kind in _PACKED:
        return _packed(items, *_PACKED[kind])
    if kind is str or kind is bytes:
        return np.fromiter(items, object, len(items))
    if kind in (np.datetime64, np.timedelta64):
        return np.array(items) if len(set(map(_dtype_of, items))) == 1 else None
    return np.array(items, kind) if issubclass(kind, np.number | np.bool_) else None


def _packed(items: list[Any], code: str, dtype: DType) -> "Array | None":
    """None if a number is too large. On plain numbers, struct is faster than numpy."""
    try:
        return np.frombuffer(bytearray(struct.Struct(f"{len(items)}{code}").pack(*items)), dtype)
    except (struct.error, OverflowError):
        return None


def _from_mixed(value: list[Any], dtype: "DType | None") -> Array:
    """Convert each item alone, and check that none changes in the dtype that numpy finds for them all."""
    parts: dict[DType, list[Array]] = defaultdict(list)

    def unpacked(item: Any, depth: int) -> Any:
        if isinstance(item, _CONVERTED_TYPES):
            item = converted(item)
        if isinstance(item, STRING_TYPES):
            return item
        if offers_array(item) and not (dtype is None and is_frame(item) and named_columns(item) is not None):
            array = _from_array_like(item)
            parts[array.dtype].append(array)
            return array if array.ndim else array[()]
        _refuse_if_known(item)
        if type(item) not in _PLAIN and nests.as_mapping(item) is not None:
            # Numpy would take the keys of any Mapping but a dict, and the values of a frame.
            raise TypeMismatch(f"expected {expectation(dtype)}, got a list that holds {describe(item)}")
        if _is_sequence(item):
            if depth >= _MAX_DEPTH:
                raise TypeMismatch(f"got lists that are nested over {_MAX_DEPTH} deep")
            return [unpacked(inner, depth + 1) for inner in item]
        array = _guess(item, None)
        if array.dtype != object:
            parts[array.dtype].append(array)
        return item

    joined = _from_plain(unpacked(value, 0), dtype)
    for part_dtype, arrays in parts.items():
        # An object array of anything but strings is refused later, with the item that is to blame.
        if part_dtype != joined.dtype and joined.dtype != object:
            part = np.concatenate(arrays, axis=None)
            check_joined(part, joined.dtype, "a list", "Give its items one dtype, or use two fields")
    return joined


def _is_sequence(value: Any) -> bool:
    """Whether numpy would go through its items. A buffer, such as an array.array, has a dtype of its own."""
    if not (hasattr(value, "__len__") and hasattr(value, "__getitem__")):
        return False
    try:
        memoryview(value).release()
    except TypeError:
        return True
    return False


def _guess(value: Any, dtype: "type | None") -> Array:
    try:
        return np.array(value, dtype)
    except OverflowError as error:
        raise TypeMismatch(
            f"got {describe(value)}, which no one dtype holds ({error}). Give its items one dtype"
        ) from None
    except (ValueError, TypeError, RuntimeError) as error:
        raise TypeMismatch(
            f"got {describe(value)}, which makes no array ({error}). For rows of different lengths use Ragged"
        ) from None


def _from_plain(value: Any, dtype: "DType | None") -> Array:
    """Numpy guesses a dtype for Python values, and the guess can round integers or turn numbers into text."""
    first = value
    while isinstance(first, list) and first:
        first = first[0]
    array = _guess(value, object if isinstance(first, STRING_TYPES) else None)
    kind = array.dtype.kind
    if kind in "SUT":
        return np.array(value, object)
    if isinstance(first, int) and (kind == "O" or array.dtype == np.uint64):
        return _from_large_numbers(value, INT64 if dtype is None else dtype)
    if isinstance(value, list) and array.dtype in (np.float64, np.complex128):
        magnitudes = np.abs(array.real)
        if (np.isfinite(magnitudes) & (magnitudes >= EXACT_IN_FLOAT64)).any():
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
    except (ArithmeticError, TypeError, ValueError, DeprecationWarning):  # numpy 1 warns of an overflow.
        pass
    raise TypeMismatch(f"expected {expectation(dtype)}, got {describe(value)}, which it can't hold exactly")
