"""Byte planes: plane k holds byte k of every value, which puts bytes that are alike side by side."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from snapshot_io._types.dtypes import UINT8, Array


def split_planes(data: Array, width: int) -> list[Array]:
    """The planes of values that are `width` bytes each, without those at the end that are all zero, but never none."""
    planes = list(np.ascontiguousarray(data.reshape(-1, width).T))
    while len(planes) > 1 and not planes[-1][0] and planes[-1].tobytes() == bytes(len(planes[-1])):
        planes.pop()
    return planes


def join_planes(planes: Sequence[Any], width: int) -> Array:
    first = np.frombuffer(planes[0], UINT8)
    # Widening places the first plane and zeroes the others in one vectorised pass.
    joined = first.astype(f"<u{width}") if width <= 8 else np.outer(first, np.arange(width) == 0)
    matrix = joined.view(UINT8).reshape(-1, width)
    for byte, plane in enumerate(planes[1:], 1):
        matrix[:, byte] = np.frombuffer(plane, UINT8)
    return matrix.reshape(-1)
