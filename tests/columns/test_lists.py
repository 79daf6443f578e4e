"""A list is stored exactly or refused, whatever its items are."""

import array
import collections
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest

import snapshot_io as sio
from tests.support.doors import assert_refused
from tests.support.elements import exact

BIG = 2**53 + 1
MASKED = np.ma.masked_array([1, -999], [False, True])
SECOND = np.timedelta64(1, "s")


class OwnSequence:
    def __init__(self, *items):
        self.items = items

    def __len__(self):
        return len(self.items)

    def __getitem__(self, index):
        return self.items[index]


class OffersMasked:
    def __array__(self, dtype=None, copy=None):
        return MASKED


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ([MASKED, MASKED], [[np.int64(1), None]] * 2),
        ([[1, 2], MASKED], [[np.int64(1), np.int64(2)], [np.int64(1), None]]),
        ([(MASKED,)], [([np.int64(1), None],)]),
        ([1.5, np.ma.masked], [np.float64(1.5), None]),
        ([False, np.ma.masked_array(True, True)], [np.False_, None]),
        ([["a", "b"], np.ma.masked_array(["a", "b"], [False, True])], [["a", "b"], ["a", None]]),
        ([np.datetime64("2020-01"), np.datetime64(1, "W")], np.array(["2020-01-01", "1970-01-08"], "M8[D]")),
        ([ml_dtypes.float8_e4m3fn(1), np.int8(127)], np.array([1, 127], np.float32)),
    ],
    ids=lambda value: type(value).__name__,
)
def test_what_numpy_would_change_is_kept_only_with_widen(path, value, expected):
    with pytest.raises(sio.SpecError, match=r"(mask|one dtype).*widen=True"):
        sio.write(path, [value], widen=False)
    with pytest.raises(ValueError, match=r"mask|one dtype"):
        sio.Ragged(value, [0, len(value)])
    assert repr(sio.write(path, [value])[0]) == repr(expected)


@pytest.mark.parametrize(
    ("value", "words"),
    [
        ([collections.deque([MASKED])], "mask"),
        ([OwnSequence(MASKED)], "mask"),
        (OffersMasked(), "mask"),
        ([np.datetime64("2500-01-01"), np.datetime64(1, "ns")], "one dtype"),
        ([np.array(["2500"], "M8[Y]"), np.array([1], "M8[ns]")], "one dtype"),
        ([np.timedelta64(10**6, "D"), np.timedelta64(1, "ns")], "one dtype"),
        ([SECOND, 5], "one dtype"),
        ([np.datetime64(1, "s"), SECOND], "one dtype|no array"),
        ([[1], np.array([1], "M8[ns]")], "one dtype"),
        ([np.array(BIG), np.array(0.5)], "exactly"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_what_numpy_would_change_is_refused(path, value, words):
    with pytest.raises(sio.SpecError, match=words):
        sio.write(path, [value], widen=False)
    # With widen, the items are then tried one by one.
    assert_refused(path, value, f"{words}|no one type holds|nothing is pickled")


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ([BIG, -(2**63)], np.array([BIG, -(2**63)])),
        ([[1, 2], (3, 4)], np.array([[1, 2], [3, 4]])),
        ([-0.0, float("nan")], np.array([-0.0, np.nan])),
        ([1, 0.5], np.array([1, 0.5])),
        ([2**60, 0.5], np.array([2.0**60, 0.5])),
        ([True, False], np.array([True, False])),
        ([True, BIG], np.array([1, BIG])),
        ([("a\0", "b")], np.array([["a\0", "b"]], object)),
        ([np.float32(0.1), np.float32(1)], np.array([0.1, 1], np.float32)),
        ([np.array(3), np.array(0.5)], np.array([3, 0.5])),
        ([np.ma.masked_array([1, 2]), range(2)], np.array([[1, 2], [0, 1]])),
        ([array.array("h", [1])], np.array([[1]], np.int16)),
        ([np.eye(2).view(np.matrix)], np.eye(2)[None]),
        (
            [np.datetime64("2020-01-01"), np.datetime64(1, "s"), np.datetime64("NaT")],
            np.array(["2020", 1, "NaT"], "M8[s]"),
        ),
    ],
    ids=lambda value: type(value).__name__,
)
def test_what_one_array_holds_is_kept(path, value, expected):
    assert exact(sio.write(path, [value])[0]) == exact(expected)


def test_a_spec_can_hold_what_numpys_guess_would_round(path):
    snap = sio.write(path, [[np.array(BIG), np.array(2.0)], [BIG, 2.0]], spec=sio.TensorSpec((2,), "int64"))
    assert snap.to_numpy().tolist() == [[BIG, 2]] * 2


def test_a_span_of_years_is_no_number_of_seconds(path):
    with pytest.raises(sio.SpecError, match="timedelta64"):
        sio.write(path, [np.timedelta64(1, "Y")], spec=sio.TensorSpec((), "timedelta64[s]"))


def test_a_list_that_holds_itself(path):
    value = []
    value.append(value)
    with pytest.raises(sio.SpecError, match="nested"):
        sio.write(path, [value], widen=False)
    with pytest.raises(sio.UnsupportedError, match="nested"):
        sio.write(path, [value])


def test_a_ragged_made_from_a_list_can_be_changed():
    ragged = sio.Ragged([1, 2], [0, 2])
    ragged.values[0] = 7
    assert ragged.to_list() == [[7, 2]]


def test_a_store_that_iterates_over_its_keys_is_not_taken_for_elements(path):
    class Store:
        def keys(self):
            return ["images"]

        def __iter__(self):
            return iter(self.keys())

        def __contains__(self, key):
            return key == "images"

        def __getitem__(self, key):
            return np.zeros(3)

    assert list(sio.write(path, Store())) == [{"images": 0.0}] * 3
    assert list(sio.write(path, OwnSequence(1, 2), mode="overwrite")) == [1, 2]


def test_no_other_library_is_imported(path):
    script = """
import sys, numpy as np, snapshot_io as sio
class Own:
    def __array__(self, dtype=None, copy=None): return np.zeros(2)
sio.write(sys.argv[1], [(Own(), [Own(), (1, 2)])])
print({"pandas", "pyarrow", "polars", "torch", "scipy", "PIL"} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", script, path], text=True).strip() == "set()"
