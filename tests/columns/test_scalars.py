"""Python's and pandas' times, and Decimals, UUIDs, paths, dataclasses and Mappings."""

import collections
import dataclasses
import pathlib
import types
from datetime import date, datetime, time, timedelta, timezone
from decimal import Decimal
from uuid import UUID

import numpy as np
import pytest

import snapshot_io as sio
from tests.support.optional import need
from tests.support.plain import plain

EAST = timezone(timedelta(hours=2))
NOON = datetime(2020, 1, 1, 12)


@dataclasses.dataclass
class Point:
    x: int


def assert_kept_anywhere(path, value, expected):
    snap = sio.write(path, [{"one": value, "many": [value, value], "gaps": [None, value]}, {"many": [], "gaps": None}])
    assert repr(snap[0]["one"]) == repr(expected)
    assert list(map(repr, snap[0]["many"])) == [repr(expected)] * 2
    assert repr(snap[0]["gaps"]) == repr([None, expected])
    assert plain(snap[1]) == {"many": [], "gaps": None}


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (datetime.max, np.datetime64("9999-12-31T23:59:59.999999")),
        (datetime.min.replace(tzinfo=EAST), np.datetime64("0000-12-31T22:00:00.000000")),
        (date.min, np.datetime64("0001-01-01")),
        (timedelta(10**8, 0, 1), np.timedelta64(864 * 10**16 + 1, "us")),
        (Decimal("-1.50E-30"), Decimal("-1.50E-30")),
        (Decimal("sNaN"), Decimal("sNaN")),
        (UUID(int=256), UUID(int=256)),
        (pathlib.PurePosixPath("a/b"), "a/b"),
        (Point(1), {"x": np.int64(1)}),
        (collections.UserDict(x=1), {"x": np.int64(1)}),
        (collections.ChainMap({"x": 1}), {"x": np.int64(1)}),
        (types.MappingProxyType({"x": 1}), {"x": np.int64(1)}),
    ],
    ids=lambda value: type(value).__name__,
)
def test_pythons_own(path, value, expected):
    assert_kept_anywhere(path, value, expected)


@pytest.mark.slow
def test_pandas_own(path):
    pd = need("pandas")
    assert_kept_anywhere(path / "a", pd.Timestamp(1, tz="Asia/Tokyo"), np.datetime64(1, "ns"))
    assert_kept_anywhere(path / "b", pd.Timestamp.max, np.datetime64(2**63 - 1, "ns"))
    assert_kept_anywhere(path / "c", pd.Timedelta(-1), np.timedelta64(-1, "ns"))
    assert plain(list(sio.write(path / "d", [[pd.NaT, NOON, pd.NA], pd.NaT]))) == [[None, NOON, None], None]
    for step in (1, -1):
        times = [NOON, pd.Timestamp(1)][::step]
        assert list(sio.write(path / str(step), times)) == [np.datetime64(NOON), np.datetime64(1, "ns")][::step]
        with pytest.raises(sio.SpecError, match="exactly"):
            sio.write(path / "e", [datetime.max, pd.Timestamp(1)][::step])


@pytest.mark.parametrize(
    ("elements", "words"),
    [
        ([time(12)], "since midnight"),
        ([[time(12)]], "since midnight"),
        ([timedelta.max], "too long"),
        ([NOON, NOON.replace(tzinfo=EAST)], "time zone"),
        ([[NOON, NOON.replace(tzinfo=EAST)]], "time zone"),
        ([[collections.deque([NOON, NOON.replace(tzinfo=EAST)])]], "time zone|deque"),
        ([[1, Decimal("sNaN")]], "exactly"),
    ],
)
def test_what_is_refused(path, elements, words):
    for ordered in (elements, elements[::-1]):
        with pytest.raises(sio.SpecError, match=words):
            sio.write(path, ordered)
