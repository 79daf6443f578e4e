"""Python numbers and lists as arrays. Numpy's own conversion rounds, wraps and drops masks without a word."""

import struct
from collections import defaultdict
from functools import reduce
from operator import attrgetter, iadd
from typing import Any

import numpy as np

from snapshot_io._errors import Misfit
from snapshot_io._types import nests, scalars
from snapshot_io._types.casting import STRING_TYPES, check_joined, describe, expectation
from snapshot_io._types.dtypes import EXACT_IN_FLOAT64, FLOAT64, INT64, Array, DType
from snapshot_io._types.foreign import from_array_like, offers_array, refuse_if_known
from snapshot_io._types.tables import is_frame, named_columns

_MAX_DEPTH = 64  # Numpy's limit on axes.
_PACKED = {int: ("q", INT64), float: ("d", FLOAT64), bool: ("?", np.dtype(bool))}
_PLAIN = frozenset({bool, int, float, complex, str, bytes})
_LEVELS = frozenset({list, tuple})
_dtype_of = attrgetter("dtype")


def from_list(value: list[Any], dtype: "DType | None") -> Array:
    """`dtype` is the one that is wanted in the end, if any."""
    items, kinds, shape = _innermost(value)
    if (array := _from_one_kind(items, kinds)) is not None:
        return array if items is value else array.reshape(shape)
    if kinds <= _PLAIN or (kinds == {np.ndarray} and len(set(map(_dtype_of, items))) == 1):
        return from_plain(value, dtype)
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

    def converted(item: Any, depth: int) -> Any:
        if isinstance(item, scalars.CONVERTED_TYPES):
            item = scalars.converted(item)
        if isinstance(item, STRING_TYPES):
            return item
        if offers_array(item) and not (dtype is None and is_frame(item) and named_columns(item) is not None):
            array = from_array_like(item)
            parts[array.dtype].append(array)
            return array if array.ndim else array[()]
        refuse_if_known(item)
        if type(item) not in _PLAIN and nests.as_mapping(item) is not None:
            # Numpy would take the keys of any Mapping but a dict, and the values of a frame.
            raise Misfit(f"expected {expectation(dtype)}, got a list that holds {describe(item)}")
        if _is_sequence(item):
            if depth >= _MAX_DEPTH:
                raise Misfit(f"got lists that are nested over {_MAX_DEPTH} deep")
            return [converted(inner, depth + 1) for inner in item]
        array = _guess(item, None)
        if array.dtype != object:
            parts[array.dtype].append(array)
        return item

    joined = from_plain(converted(value, 0), dtype)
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
        raise Misfit(f"got {describe(value)}, which no one dtype holds ({error}). Give its items one dtype") from None
    except (ValueError, TypeError, RuntimeError) as error:
        raise Misfit(
            f"got {describe(value)}, which makes no array ({error}). For rows of different lengths use Ragged"
        ) from None


def from_plain(value: Any, dtype: "DType | None") -> Array:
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
    raise Misfit(f"expected {expectation(dtype)}, got {describe(value)}, which it can't hold exactly")
