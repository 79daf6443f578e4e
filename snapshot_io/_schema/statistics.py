"""The statistics of a field's values and shapes, from which widening tells which types hold them exactly."""

import dataclasses
import functools
from collections.abc import Iterable
from typing import Any

import numpy as np

from snapshot_io._base.errors import TypeMismatch
from snapshot_io._columns import dtypes
from snapshot_io._columns.coercion import to_array
from snapshot_io._columns.columns import Column, Shape, TensorSpec, common_shape, shape_fitting
from snapshot_io._columns.containers import VarLen
from snapshot_io._columns.dtypes import (
    EXACT_IN_FLOAT64,
    Array,
    DType,
    cast_exactly,
    describe,
    expectation,
    loses_negative_zero,
    numpy_dtype,
)

_INTEGERS = ("int64", "uint64")
_FLOATS = ("float64", "complex128")
_TIME_UNITS = ("D", "s", "ms", "us", "ns", "ps", "fs", "as")
_TIMES = tuple(f"datetime64[{unit}]" for unit in _TIME_UNITS)
_SPANS = tuple(f"timedelta64[{unit}]" for unit in ("M", *_TIME_UNITS))  # No number of days is a span of months.
_SHORT_INTEGERS = ("int8", "uint8", "int16", "uint16")
_SHORT_FLOATS = ("float16", "float32", "complex64")
_SAMPLE = 16
Dimensions = tuple[int | None, ...]
_EMPTY_VECTOR = (0,)


class NeedsValueScan(Exception):
    """The signal that the choice of a dtype depends on stored values that nobody has observed."""

    path: tuple[str | int, ...] = ()


def _widest_dtypes(dtype: DType) -> tuple[str, ...]:
    """If any dtype holds some values of this family, one of these does. They are in the order of preference."""
    if dtype.kind in "mM":
        return _TIMES if dtype.kind == "M" else _SPANS
    return () if dtypes.in_memory(dtype).kind == "O" else _INTEGERS + _FLOATS


@dataclasses.dataclass(frozen=True)
class ValueStatistics:
    """A field's dtype, and what its values have shown about the other dtypes that could hold them."""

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
    def unobserved(cls, dtype: DType) -> "ValueStatistics":
        return cls(dtype, _widest_dtypes(dtype), has_unobserved=True)

    @classmethod
    def blank(cls, dtype: DType, is_guess: bool = False) -> "ValueStatistics":
        return cls(dtype, _widest_dtypes(dtype), is_blank=True, is_guess=is_guess)

    @classmethod
    def about_to_see(cls, array: Array, dtype: DType, is_guess: bool) -> "ValueStatistics":
        """For the type that is to collect `array`, and will then observe it."""
        return cls(dtype, _widest_dtypes(dtype)) if array.size else cls.blank(dtype, is_guess)

    def observing(self, values: Array) -> "ValueStatistics":
        if not self.holders or not values.size:
            return self
        holders = _holders_of(dtypes.in_numpy_dtype(values), self.holders)
        return self if holders == self.holders else dataclasses.replace(self, holders=holders)

    def with_zone(self, is_zoned: bool | None) -> "ValueStatistics":
        return self if is_zoned in (None, self.is_zoned) else dataclasses.replace(self, is_zoned=is_zoned)

    def joined(self, other: "ValueStatistics") -> "ValueStatistics | None":
        if other.is_blank:
            return other if self.is_blank and other._precedence > self._precedence else self  # noqa: SLF001
        if self.is_blank:
            return other
        zones_differ = {self.is_zoned, other.is_zoned} == {True, False}
        if zones_differ or _widest_dtypes(self.dtype) != _widest_dtypes(other.dtype):
            return None
        holders = tuple(name for name in self.holders if name in other.holders)
        has_unobserved = self.has_unobserved or other.has_unobserved
        dtype = self.dtype if self.dtype == other.dtype else _promoted_safely(self.dtype, other.dtype)
        integers = ""
        if dtype is not None and dtypes.name_of(dtype) in _SHORT_FLOATS:
            dtype, integers = _with_integers(dtype, self, other)
        if dtype is None:
            if has_unobserved and holders:
                raise NeedsValueScan
            dtype = _chosen_holder(self.dtype, other.dtype, holders)
        if dtype is None:
            return None
        is_zoned = other.is_zoned if self.is_zoned is None else self.is_zoned
        return ValueStatistics(dtype, holders, has_unobserved=has_unobserved, is_zoned=is_zoned, integers=integers)

    @property
    def _precedence(self) -> tuple[Any, ...]:
        """Among empty arrays, float64 may be numpy's default and gives way. Of the other dtypes the widest wins."""
        return not self.is_guess, self.dtype != np.float64, self.dtype.itemsize, dtypes.name_of(self.dtype)

    def all_observed(self) -> "ValueStatistics":
        return dataclasses.replace(self, has_unobserved=False) if self.has_unobserved else self

    def absorbs(self, dtype: DType) -> bool:
        """Whether values that come in this dtype leave ours as it is, provided that it holds them."""
        return _absorbs(self, dtype)

    def to_array(self, value: Any, widen: bool) -> Array:
        """A value in our dtype. Raises TypeMismatch if that changes it, or with `widen` if it needs a wider one."""
        if type(value) is np.ndarray and value.dtype == self.dtype:
            return value
        try:
            array, own = to_array(value)
        except TypeMismatch:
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
                raise TypeMismatch(f"expected {expectation(self.dtype)}, got {describe(value)}")
        if loses_negative_zero(array, self.dtype):
            raise TypeMismatch(f"expected {expectation(self.dtype)}, got -0.0, whose sign it can't hold")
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
    def from_json(cls, stored: dict[str, Any], dtype: DType) -> "ValueStatistics":
        if "blank" in stored:
            return cls.blank(dtype, stored["blank"] == "lists")
        widest = _widest_dtypes(dtype)
        holders = tuple(name for name in widest if name in stored.get("holders", widest))
        is_zoned = bool(stored["zoned"]) if "zoned" in stored else None
        integers = stored["integers"] if stored.get("integers") in _SHORT_INTEGERS else ""
        has_unobserved = stored.get("observed") is not True
        return cls(dtype, holders, has_unobserved=has_unobserved, is_zoned=is_zoned, integers=integers)


@functools.lru_cache(1024)
def _absorbs(seen: ValueStatistics, dtype: DType) -> bool:
    joined = seen.all_observed().joined(ValueStatistics(dtype, _widest_dtypes(dtype)))
    return joined is not None and (joined.dtype, joined.integers) == (seen.dtype, seen.integers)


def _with_integers(floats: DType, *both: ValueStatistics) -> tuple[DType, str]:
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
    except TypeMismatch:
        return False
    return True


@dataclasses.dataclass(frozen=True)
class ShapeStatistics:
    """The shapes that a field's arrays have had.

    `by_rank` has the narrowest shape for each rank that was seen, by ascending rank.

    An empty vector, such as `[]`, can't say what its rows would have looked like. It is noted apart, and is read with
    the other arrays' axes.
    """

    by_rank: tuple[Dimensions, ...]
    has_empty_vector: bool = False

    @classmethod
    def of(cls, shapes: Iterable[Dimensions], has_empty_vector: bool = False) -> "ShapeStatistics":
        by_rank: dict[int, Any] = {}
        for shape in shapes:
            if shape == _EMPTY_VECTOR:
                has_empty_vector = True
            else:
                by_rank[len(shape)] = common_shape(by_rank.get(len(shape), shape), shape)
        return cls(tuple(by_rank[rank] for rank in sorted(by_rank)), has_empty_vector)

    @classmethod
    def within(cls, shape: Shape) -> "ShapeStatistics":
        """For arrays of which only the spec is known."""
        return cls(((), (None,)) if shape is None else (shape,))

    @property
    def shape(self) -> Shape:
        if not self.by_rank:
            return _EMPTY_VECTOR
        if len(self.by_rank) > 1:
            return None
        (shape,) = self.by_rank
        if not self.has_empty_vector:
            return shape
        return common_shape(shape, (0, *shape[1:]))

    @property
    def hides_empty_vectors(self) -> bool:
        """Whether some stored arrays lack axes that the spec has."""
        return self.has_empty_vector and len(self.shape or ()) > 1

    def joined(self, other: "ShapeStatistics") -> "ShapeStatistics":
        if other == self:
            return self
        return ShapeStatistics.of([*self.by_rank, *other.by_rank], self.has_empty_vector or other.has_empty_vector)

    def observing(self, column: Column) -> "ShapeStatistics":
        if not len(column):
            return self
        if not isinstance(column, VarLen):
            return self.joined(ShapeStatistics.of([column.shape[1:]]))
        shapes = column.shapes
        if shapes.min(initial=1) > 0:  # One rank, and no empty vector.
            return self.joined(ShapeStatistics.of([shape_fitting(shapes) or ()]))
        ranks = (shapes >= 0).sum(axis=1)
        is_empty_vector = (ranks == 1) & (shapes[:, :1] == 0).all(axis=1)
        others, ranks = shapes[~is_empty_vector], ranks[~is_empty_vector]
        found: list[Any] = [shape_fitting(others[ranks == rank]) for rank in np.unique(ranks)]
        return self.joined(ShapeStatistics.of(found, bool(is_empty_vector.any())))

    def of_items(self, may_be_scalars: bool) -> "ShapeStatistics":
        """The shapes of the arrays' items along their first axis. None of the arrays may be a scalar."""
        inner = [shape[1:] for shape in self.by_rank if shape[0] != 0]
        return ShapeStatistics.of(shape for shape in inner if shape or may_be_scalars)

    def to_json(self) -> dict[str, Any]:
        """What differs from `within` the spec's shape."""
        stored: dict[str, Any] = {}
        if self.by_rank != ShapeStatistics.within(self.shape).by_rank:
            stored["shapes"] = self.by_rank
        if self.has_empty_vector:
            stored["empty_vector"] = True
        return stored

    @classmethod
    def from_json(cls, stored: dict[str, Any], shape: Shape) -> "ShapeStatistics":
        listed = stored.get("shapes", cls.within(shape).by_rank)
        checked: list[Any] = [TensorSpec(list(dimensions), bool).shape for dimensions in listed]
        seen = cls.of(checked, stored.get("empty_vector") is True)
        if seen.shape != shape:
            raise ValueError(f"the shapes {listed} don't make the shape {shape}")
        return seen
