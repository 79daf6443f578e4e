"""Python's own scalars that numpy has no exact conversion for: times and paths."""

import datetime
import os
from typing import Any

import numpy as np

from snapshot_io._errors import Misfit
from snapshot_io._types.libraries import is_from

_EPOCH = datetime.datetime(1970, 1, 1)
_UTC_EPOCH = _EPOCH.replace(tzinfo=datetime.timezone.utc)
_MICROSECOND = datetime.timedelta(microseconds=1)

CONVERTED_TYPES = (datetime.date, datetime.timedelta, os.PathLike)


def is_missing(value: Any) -> bool:
    """None, and what pandas and numpy put in its place."""
    if value is None:
        return True
    kind = type(value)
    return kind.__name__ in ("NAType", "NaTType", "MaskedConstant") and kind.__module__.startswith(("pandas", "numpy"))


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
    if not isinstance(value, list | tuple):
        return True if getattr(getattr(value, "dtype", None), "tz", None) is not None else None
    found = set(map(is_zoned, value)) - {None}
    if len(found) > 1:
        raise Misfit("got a list of times with and without a time zone. Give all of them a zone, or none")
    return found.pop() if found else None
