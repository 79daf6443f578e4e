"""A plain model of what is stored: when two values are equal, and which values can share a field."""

import datetime
import decimal
import math
import uuid

import numpy as np

import snapshot_io as sio

_NANOSECONDS = {"W": 7 * 86400 * 10**9, "D": 86400 * 10**9, "h": 3600 * 10**9, "m": 60 * 10**9}
_NANOSECONDS |= {"s": 10**9, "ms": 10**6, "us": 10**3, "ns": 1}


def _time(value):
    """A family, and a number of nanoseconds or months."""
    if isinstance(value, datetime.datetime) and value.tzinfo:
        value = value.astimezone(datetime.timezone.utc).replace(tzinfo=None)
    if not isinstance(value, np.generic):
        value = np.timedelta64(value) if isinstance(value, datetime.timedelta) else np.datetime64(value)
    family = "time" if isinstance(value, np.datetime64) else "span"
    if np.isnat(value):
        return family, None
    unit = np.datetime_data(value.dtype)[0]
    if unit in "YM" and family == "span":
        return "months", int(value.astype("timedelta64[M]").astype(np.int64))
    if unit in "YM":
        return _time(value.astype("datetime64[D]"))
    return family, int(value.astype(np.int64)) * _NANOSECONDS[unit]


def _scalar(value):
    """A family, and a form that is equal for equal values in any dtype."""
    if isinstance(value, datetime.date | datetime.timedelta | np.datetime64 | np.timedelta64):
        return _time(value)
    for kind in (str, bytes, decimal.Decimal, uuid.UUID):
        if isinstance(value, kind):
            return kind.__name__, bytes(value) if kind is bytes else str(value)
    number = value.item() if isinstance(value, np.generic) else value
    assert isinstance(number, int | float | complex), f"{value!r} is no value"
    if number == 0 and math.copysign(1, number.real) < 0:
        return "number", "-0.0"
    return "number", number if number == number else "nan"


def _opened(value):
    return value[()] if isinstance(value, np.ndarray) and not value.ndim else value


def plain(value, in_list=False):
    """A form that is equal for equal values. An array is its list, and so is a tuple in a list, as in numpy."""
    value = _opened(value)
    if value is None:
        return None
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, tuple) and not in_list:
        return "tuple", [plain(item) for item in value]
    if isinstance(value, list | tuple | np.ndarray):
        return [plain(item, in_list=True) for item in value]
    if isinstance(value, sio.Ragged):
        return "ragged", plain(value.values), value.row_splits.tolist()
    if isinstance(value, sio.Sparse):
        return "sparse", value.indices.tolist(), plain(value.values), value.dense_shape.tolist()
    return _scalar(value)


def plains(elements):
    return [plain(element) for element in elements]


def _everything_in(value):
    members = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ()
    return [value, *(found for member in members for found in _everything_in(member))]


def _lists_in(value):
    return [found for found in _everything_in(value) if isinstance(found, list)]


def has_tuple_in_list(value):
    return any(isinstance(item, tuple) for items in _lists_in(value) for item in items)


def has_mixed_list(value):
    """Whether numpy would have to find one dtype for a list's items, which it may fail to do."""

    def kind_of(scalar):
        return type(scalar), getattr(scalar, "dtype", None)

    return any(len(set(map(kind_of, _scalars_in(items)))) > 1 for items in _lists_in(value))


def has_array_without_rows(value):
    return any(getattr(found, "ndim", 0) > 1 and 0 in found.shape[:-1] for found in _everything_in(value))


def has_empty_array(value):
    return any(isinstance(found, np.ndarray) and not found.size for found in _everything_in(value))


def _is_float(number):
    return not isinstance(number, int) or int(float(number)) == number


def _is_integer(number, low, high):
    return not isinstance(number, str) and not number.imag and low <= number.real < high and number.real % 1 == 0


def _one_dtype_holds(scalars):
    pairs = list(map(_scalar, scalars))
    families, values = {family for family, _ in pairs}, [value for _, value in pairs]
    if len(families) > 1:
        return False
    if families == {"number"}:
        ranges = [(-(2**63), 2**63), (0, 2**64)]
        return all(map(_is_float, values)) or any(all(_is_integer(n, *ends) for n in values) for ends in ranges)
    if families & {"time", "span"}:
        zones = {getattr(time, "tzinfo", None) is None for time in scalars if isinstance(time, datetime.date)}
        ticks = [value for value in values if value is not None]
        units = _NANOSECONDS.values()
        return len(zones) < 2 and any(all(n % unit == 0 and abs(n // unit) < 2**63 for n in ticks) for unit in units)
    return True


def _shape(value):
    """That of the array that a value makes, or None."""
    if isinstance(value, np.ndarray):
        return value.shape
    if not isinstance(value, list):
        return None if value is None or isinstance(value, dict | tuple | sio.Ragged | sio.Sparse) else ()
    shapes = set(map(_shape, value)) or {()}
    return None if len(shapes) > 1 or None in shapes else (len(value), *shapes.pop())


def _scalars_in(value):
    value = _opened(value)
    return [s for item in value for s in _scalars_in(item)] if isinstance(value, list | np.ndarray) else [value]


def can_join(values):
    """Whether one field holds them all. It doesn't know about tuples in lists."""
    values = [_opened(value) for value in values if value is not None]

    def all_are(kind):
        return all(isinstance(value, kind) for value in values)

    if all_are(dict):
        keys = {key for value in values for key in value}
        return all(can_join([value.get(key) for value in values]) for key in keys)
    if all_are(tuple):
        return len(set(map(len, values))) == 1 and all(map(can_join, zip(*values, strict=True)))
    if all_are(sio.Ragged) or all_are(sio.Sparse):
        arrays = [value.values for value in values]
        return not any(isinstance(item, decimal.Decimal | uuid.UUID) for item in _scalars_in(arrays)) and can_join(
            arrays
        )
    if None not in map(_shape, values):
        return _one_dtype_holds(_scalars_in(values))
    return all_are(list | np.ndarray) and can_join([item for value in values for item in value])
