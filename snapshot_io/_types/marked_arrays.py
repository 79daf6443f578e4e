"""Arrays that remember something of their values which numpy's dtypes can't, for other libraries' columns."""

from typing import Any

import numpy as np

from snapshot_io._types.dtypes import Array


class Times(np.ndarray[Any, Any]):
    """Times that are known to have had a zone, or to have had none."""

    is_zoned: bool

    def __getitem__(self, index: Any) -> Any:
        item = super().__getitem__(index)
        # A numpy scalar would forget.
        return item if isinstance(item, np.ndarray) else np.asarray(item).view(type(self))


class _ZonedTimes(Times):
    is_zoned = True


class _NaiveTimes(Times):
    is_zoned = False


class JsonValues(np.ndarray[Any, Any]):
    """The values of a field that had a JsonSpec before it became an Arrow column."""


class UncutStrings(np.ndarray[Any, Any]):
    """The numbers of strings that still lie end to end. `stored` has their bytes, and the bounds of each."""

    stored: tuple[Array, Array]

    def __array_finalize__(self, source: Any) -> None:
        if isinstance(source, UncutStrings):
            self.stored = source.stored


def with_zone(array: Array, is_zoned: bool | None) -> Array:
    if is_zoned is None or array.dtype.kind != "M":
        return array
    return array.view(_ZonedTimes if is_zoned else _NaiveTimes)
