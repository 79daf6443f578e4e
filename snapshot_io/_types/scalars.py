"""Python's own scalars that numpy has no exact conversion for: times and paths."""

import datetime
import functools
import os
from collections import deque
from typing import Any

import numpy as np

from snapshot_io._errors import Misfit
from snapshot_io._types.libraries import is_from
from snapshot_io._types.marked_arrays import Times

_EPOCH = datetime.datetime(1970, 1, 1)
_UTC_EPOCH = _EPOCH.replace(tzinfo=datetime.timezone.utc)
_MICROSECOND = datetime.timedelta(microseconds=1)

CONVERTED_TYPES = (datetime.date, datetime.timedelta, os.PathLike)
TIME_OF_DAY = "No dtype holds a time of day. Store it as text, or as the timedelta since midnight"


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
    """A value of one of the CONVERTED_TYPES as a numpy scalar or a string."""
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    if is_missing(value):
        raise Misfit("got pandas' NaT, which is a missing value")
    if is_from("pandas", value, "Timestamp", "Timedelta"):
        return value.to_numpy()
    if isinstance(value, datetime.datetime):
        epoch = _EPOCH if value.utcoffset() is None else _UTC_EPOCH
        return np.datetime64((value - epoch) // _MICROSECOND, "us")
    if isinstance(value, datetime.date):
        return np.datetime64(value, "D")
    microseconds = value // _MICROSECOND
    if abs(microseconds) >= 2**63:
        raise Misfit(f"got {value!r}, which is too long for a timedelta64 of microseconds")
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
        raise Misfit("got a list of times with and without a time zone. Give all of them a zone, or none")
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
