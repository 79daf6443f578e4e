"""The spec of one array, which is also that of a column, and the arithmetic of shapes."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, TypeAlias

from snapshot_io._arguments import integer
from snapshot_io._errors import UnsupportedError
from snapshot_io._limits import MAX_RANK
from snapshot_io._types import dtypes
from snapshot_io._types.dtypes import DType

Shape: TypeAlias = tuple[int | None, ...] | None


def set_shape_and_dtype(spec: Any, shape: Iterable[int | None] | None, dtype: Any) -> None:
    if shape is not None:
        if not isinstance(shape, Iterable):
            raise TypeError(f"shape must be a sequence such as (3,) or (None, 3), not {shape!r}")
        shape = tuple(None if n is None else integer("a dimension (None if it varies)", n, 0, 2**62) for n in shape)
        if len(shape) > MAX_RANK:
            raise UnsupportedError(f"A rank of {len(shape)} is over the limit of {MAX_RANK}. Reshape the array")
    object.__setattr__(spec, "shape", shape)
    object.__setattr__(spec, "dtype", dtypes.normalize(dtype))


@dataclass(frozen=True, init=False)
class TensorSpec:
    """The spec of a field that is an array, a number or a string.

    Args:
        shape: The dimensions. One that is None varies between elements, and with a shape of None the rank does too.
        dtype: A numpy dtype or its name. For strings it is `bytes` or `str`.

    Raises:
        UnsupportedError: The dtype can't be stored.

    Example:
        >>> sio.write("a.snap", [[1, 2], [3]], spec=sio.TensorSpec((None,), "uint8"))[0]
        array([1, 2], dtype=uint8)
    """

    shape: Shape
    dtype: DType

    def __init__(self, shape: Iterable[int | None] | None, dtype: Any) -> None:
        set_shape_and_dtype(self, shape, dtype)

    def __repr__(self) -> str:
        return f"TensorSpec({self.shape}, {dtypes.name_of(self.dtype)!r})"


def is_fixed(shape: Shape) -> bool:
    return shape is not None and None not in shape


def fixed_bytes(spec: TensorSpec) -> int | None:
    """The size of every array of this spec, if that is one size."""
    shape: Any = spec.shape
    return math.prod(shape) * spec.dtype.itemsize if is_fixed(shape) and not dtypes.is_string(spec.dtype) else None


def shape_fits(shape: tuple[int | None, ...], expected: Shape) -> bool:
    if expected is None or shape == expected:
        return True
    return len(shape) == len(expected) and all(e is None or e == n for n, e in zip(shape, expected, strict=True))


def common_shape(a: Shape, b: Shape) -> Shape:
    if a is None or b is None or len(a) != len(b):
        return None
    return tuple(m if m == n else None for m, n in zip(a, b, strict=True))
