"""What is known of the numbers, times or strings in a field: enough to tell which wider dtype would hold them all."""

import dataclasses
import functools
from typing import Any

import numpy as np

from snapshot_io._errors import Misfit
from snapshot_io._types import dtypes
from snapshot_io._types.casting import cast_exactly, describe, expectation, loses_negative_zero
from snapshot_io._types.coercion import to_array
from snapshot_io._types.dtypes import EXACT_IN_FLOAT64, Array, DType, numpy_dtype

_INTEGERS = ("int64", "uint64")
_FLOATS = ("float64", "complex128")
_TIME_UNITS = ("D", "s", "ms", "us", "ns", "ps", "fs", "as")
_TIMES = tuple(f"datetime64[{unit}]" for unit in _TIME_UNITS)
_SPANS = tuple(f"timedelta64[{unit}]" for unit in ("M", *_TIME_UNITS))  # No number of days is a span of months.
_SHORT_INTEGERS = ("int8", "uint8", "int16", "uint16")
_SHORT_FLOATS = ("float16", "float32", "complex64")
_SAMPLE = 16


class NeedsExamining(Exception):
    """The choice of a dtype depends on stored values that nobody has observed."""

    path: tuple[str | int, ...] = ()


def _widest_dtypes(dtype: DType) -> tuple[str, ...]:
    """If any dtype holds some values of this family, one of these does. They are in the order of preference."""
    if dtype.kind in "mM":
        return _TIMES if dtype.kind == "M" else _SPANS
    return () if dtypes.in_memory(dtype).kind == "O" else _INTEGERS + _FLOATS


@dataclasses.dataclass(frozen=True)
class SeenValues:
    dtype: DType
    holders: tuple[str, ...]  # Those of the family's widest dtypes that hold every observed value exactly.
    is_blank: bool = False  # Only empty arrays were seen, so the dtype gives way to any other.
    is_guess: bool = False  # Those were empty lists, so it gives way even to an empty array's.
    has_unobserved: bool = False  # There are values of which only the dtype is known, as in format version 1001.
    is_zoned: bool | None = None  # Whether times came with a zone. Numpy's own don't say.
    # For short floats, the common dtype of the integers among them. Numpy's promotion depends on the order without it:
    # a float32 holds int16 and uint16, but not the int32 that those two make.
    integers: str = ""

    @classmethod
    def unobserved(cls, dtype: DType) -> "SeenValues":
        return cls(dtype, _widest_dtypes(dtype), has_unobserved=True)

    @classmethod
    def blank(cls, dtype: DType, is_guess: bool = False) -> "SeenValues":
        return cls(dtype, _widest_dtypes(dtype), is_blank=True, is_guess=is_guess)

    @classmethod
    def about_to_see(cls, array: Array, dtype: DType, is_guess: bool) -> "SeenValues":
        """For the type that is to collect `array`, and will then observe it."""
        return cls(dtype, _widest_dtypes(dtype)) if array.size else cls.blank(dtype, is_guess)

    def observing(self, values: Array) -> "SeenValues":
        if not self.holders or not values.size:
            return self
        holders = _holders_of(dtypes.in_numpy_dtype(values), self.holders)
        return self if holders == self.holders else dataclasses.replace(self, holders=holders)

    def with_zone(self, is_zoned: bool | None) -> "SeenValues":
        return self if is_zoned in (None, self.is_zoned) else dataclasses.replace(self, is_zoned=is_zoned)

    def joined(self, other: "SeenValues") -> "SeenValues | None":
        if other.is_blank:
            return other if self.is_blank and other._precedence > self._precedence else self  # noqa: SLF001
        if self.is_blank:
            return other
        if _widest_dtypes(self.dtype) != _widest_dtypes(other.dtype) or {self.is_zoned, other.is_zoned} == {
            True,
            False,
        }:
            return None
        holders = tuple(name for name in self.holders if name in other.holders)
        has_unobserved = self.has_unobserved or other.has_unobserved
        dtype = self.dtype if self.dtype == other.dtype else _promoted_safely(self.dtype, other.dtype)
        integers = ""
        if dtype is not None and dtypes.name_of(dtype) in _SHORT_FLOATS:
            dtype, integers = _with_integers(dtype, self, other)
        if dtype is None:
            if has_unobserved and holders:
                raise NeedsExamining
            dtype = _chosen_holder(self.dtype, other.dtype, holders)
        if dtype is None:
            return None
        is_zoned = other.is_zoned if self.is_zoned is None else self.is_zoned
        return SeenValues(dtype, holders, has_unobserved=has_unobserved, is_zoned=is_zoned, integers=integers)

    @property
    def _precedence(self) -> tuple[Any, ...]:
        """Among empty arrays, float64 may be numpy's default and gives way. Of the other dtypes the widest wins."""
        return not self.is_guess, self.dtype != np.float64, self.dtype.itemsize, dtypes.name_of(self.dtype)

    def examined(self) -> "SeenValues":
        return dataclasses.replace(self, has_unobserved=False) if self.has_unobserved else self

    def absorbs(self, dtype: DType) -> bool:
        """Whether values that come in this dtype leave ours as it is, provided that it holds them."""
        return _absorbs(self, dtype)

    def to_array(self, value: Any, widen: bool) -> Array:
        """A value in our dtype. Raises Misfit if that changes it, or with `widen` if its own dtype asks for another."""
        if type(value) is np.ndarray and value.dtype == self.dtype:
            return value
        try:
            array, own = to_array(value)
        except Misfit:
            # Integers past int64 have no dtype of their own, so any of the widest that holds them is right.
            if widen and dtypes.name_of(self.dtype) not in self.holders:
                raise
            cast = to_array(value, self.dtype)[0]
            array = np.array(value, complex) if self.dtype.kind in "iu" else cast
        else:
            if own == self.dtype:
                return array
            cast = to_array(array, self.dtype)[0]
            if widen and array.size and not self.absorbs(own):
                raise Misfit(f"expected {expectation(self.dtype)}, got {describe(value)}")
        if loses_negative_zero(array, self.dtype):
            raise Misfit(f"expected {expectation(self.dtype)}, got -0.0, whose sign it can't hold")
        return cast

    def __str__(self) -> str:
        zone = {True: " with a time zone", False: " with no time zone", None: ""}[self.is_zoned]
        return dtypes.name_of(self.dtype) + zone

    def to_json(self) -> dict[str, Any]:
        """What differs from `unobserved`."""
        stored: dict[str, Any] = {}
        if self.is_blank:
            return {"blank": "lists" if self.is_guess else "arrays"}
        if not self.has_unobserved:
            stored["observed"] = True
        if self.holders != _widest_dtypes(self.dtype):
            stored["holders"] = self.holders
        if self.is_zoned is not None:
            stored["zoned"] = self.is_zoned
        if self.integers:
            stored["integers"] = self.integers
        return stored

    @classmethod
    def from_json(cls, stored: dict[str, Any], dtype: DType) -> "SeenValues":
        if "blank" in stored:
            return cls.blank(dtype, stored["blank"] == "lists")
        widest = _widest_dtypes(dtype)
        holders = tuple(name for name in widest if name in stored.get("holders", widest))
        is_zoned = bool(stored["zoned"]) if "zoned" in stored else None
        integers = stored["integers"] if stored.get("integers") in _SHORT_INTEGERS else ""
        has_unobserved = stored.get("observed") is not True
        return cls(dtype, holders, has_unobserved=has_unobserved, is_zoned=is_zoned, integers=integers)


@functools.lru_cache(1024)
def _absorbs(seen: SeenValues, dtype: DType) -> bool:
    joined = seen.examined().joined(SeenValues(dtype, _widest_dtypes(dtype)))
    return joined is not None and (joined.dtype, joined.integers) == (seen.dtype, seen.integers)


def _with_integers(floats: DType, *both: SeenValues) -> tuple[DType, str]:
    """The dtype for some short floats and all the integers among them, and the latter's if it still matters."""
    names = [seen.integers or numpy_dtype(seen.dtype).name for seen in both]
    if not (found := [name for name in names if name in _SHORT_INTEGERS]):
        return floats, ""
    integers = np.result_type(*found)
    return np.promote_types(floats, integers), integers.name if integers.name in _SHORT_INTEGERS else ""


def _promoted_safely(a: DType, b: DType) -> "DType | None":
    """The narrowest dtype that holds every value of two others, if there is one."""
    if a.kind in "mM" or not _widest_dtypes(a):
        return None
    a, b = numpy_dtype(a), numpy_dtype(b)
    promoted = np.promote_types(a, b)
    has_long_integers = any(dtype.kind in "iu" and dtype.itemsize == 8 for dtype in (a, b))
    return None if has_long_integers and promoted.kind in "fc" else promoted


def _chosen_holder(a: DType, b: DType, holders: tuple[str, ...]) -> "DType | None":
    if a.kind in "mM":
        # The finer of the two units, or the nearest that reaches all the times. Were it any coarser, joining an earlier
        # block's type again would change it.
        units = _widest_dtypes(a)
        finest = max((units.index(dtype.name) for dtype in (a, b) if dtype.name in units), default=0)
        preferred = list(reversed(units[: finest + 1]))
    elif "c" in (a.kind, b.kind):
        preferred = ["complex128"]
    elif "f" in (numpy_dtype(a).kind, numpy_dtype(b).kind):
        preferred = ["float64"]
    else:
        preferred = []
    return next((np.dtype(name) for name in (*preferred, *holders) if name in holders), None)


def _holders_of(values: Array, candidates: tuple[str, ...]) -> tuple[str, ...]:
    """This runs for every block that is written, so the usual cases take at most a pass or two."""
    kind = values.dtype.kind
    if kind in "biu":
        is_short = values.itemsize < 8
        low = 0 if kind != "i" or (is_short and "uint64" not in candidates) else int(values.min())
        high = 0 if is_short else int(values.max())
        is_small = max(-low, high) <= EXACT_IN_FLOAT64
        in_floats = "complex128" in candidates and (is_small or _holds("float64", values))
        fits = {"int64": high < 2**63, "uint64": low >= 0, "float64": in_floats, "complex128": in_floats}
        return tuple(name for name in candidates if fits[name])
    if kind == "f":
        if not set(candidates) & set(_INTEGERS):
            return candidates
        is_whole = _is_whole(values[:_SAMPLE]) and _is_whole(values)
        extremes = np.array([values.min(), values.max()]) if is_whole else None
        if extremes is not None and extremes[0] <= 0 <= extremes[1] and loses_negative_zero(values, dtypes.INT64):
            extremes = None
        return tuple(n for n in candidates if n in _FLOATS or (extremes is not None and _holds(n, extremes)))
    holders = (name for name in candidates if _holds(name, values[:_SAMPLE]) and _holds(name, values))
    return tuple(name for name in holders if kind != "c" or not loses_negative_zero(values, np.dtype(name)))


def _is_whole(floats: Array) -> bool:
    with np.errstate(all="ignore"):
        return bool((np.rint(floats) == floats).all())


def _holds(name: str, values: Array) -> bool:
    try:
        cast_exactly(values, np.dtype(name))
    except Misfit:
        return False
    return True
