"""Cuts: ascending positions from 0 to a length, which divide it into pieces."""

from typing import Any, Literal, SupportsInt, TypeAlias

import numpy as np

from snapshot_io._types.dtypes import Array


class EvenCuts:
    """Like the array of 0, step, 2 * step and so on, and then `length`, but with nothing kept for each cut."""

    def __init__(self, length: int, step: int) -> None:
        self._length = length
        self._step = step

    def __getitem__(self, number: SupportsInt) -> int:
        return min(int(number) * self._step, self._length)

    def searchsorted(self, positions: Any, side: Literal["left", "right"]) -> Any:
        """For positions from 0 to the length."""
        before = -(-positions // self._step)
        if side == "left":
            return before
        return before + np.logical_or(positions % self._step == 0, positions == self._length)


Cuts: TypeAlias = "Array | EvenCuts"
