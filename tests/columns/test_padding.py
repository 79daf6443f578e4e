"""to_padded and mask, on every container."""

import numpy as np
import pytest

import snapshot_io as sio
from tests.support.padding import NUMPY_CASES, PADDED_CASES, assert_pads, padded

CASES = PADDED_CASES | NUMPY_CASES


@pytest.mark.parametrize("name", CASES)
def test_length_side_and_dtype(path, name):
    elements, rows, fill = CASES[name]
    snap = sio.write(path, elements)
    assert_pads(snap.to_numpy(), rows, fill, np.dtype(np.int16))
    empty = snap.take([])
    assert empty.to_padded(0, length=4).shape[:2] == empty.mask(4).shape == (0, 4)


@pytest.mark.parametrize("length", [None, 255, 256, 65_535, 65_536])
@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("splits_dtype", [np.int32, np.int64])
def test_long_rows_that_lie_apart_in_memory(length, side, splits_dtype):
    splits = np.cumsum([0, 255, 0, 256, 65_537, 3]).astype(splits_dtype)
    for values in (np.arange(splits[-1]), np.arange(2 * splits[-1])[::2]):
        ragged = sio.Ragged(values, splits)
        got = ragged.to_padded(-1, length=length, side=side)
        assert got.tolist() == padded(ragged.to_list(), -1, length, side)
        assert np.array_equal(ragged.mask(length, side), got != -1)


@pytest.mark.parametrize("length", [2, 300])
@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("shapes_dtype", [np.int8, np.uint8, np.uint64])
def test_shapes_of_any_integer_dtype(length, side, shapes_dtype):
    varlen = sio.VarLen(np.arange(5), np.array([[2], [3]], shapes_dtype))
    got = varlen.to_padded(-1, length=length, side=side)
    assert got.tolist() == padded([[0, 1], [2, 3, 4]], -1, length, side)
    assert np.array_equal(varlen.mask(length, side), got != -1)


def test_a_record_with_gaps_gives_a_record_of_arrays(path):
    batch = sio.write(path, [{"id": 7, "words": ["a", "b"]}, None, {"id": 8, "words": []}]).to_numpy()
    got, mask = batch.to_padded(length=1), batch.mask(1)
    assert (got["id"].tolist(), got["words"].tolist()) == ([7, 0, 8], [["a"], [""], [""]])
    assert (mask["id"].tolist(), mask["words"].tolist()) == ([True, False, True], [[True], [False], [False]])


def test_a_floating_dtype_may_round():
    assert sio.Ragged([0.1, np.inf], [0, 2]).to_padded(dtype="float16").tolist() == [[np.float16(0.1), np.inf]]


@pytest.mark.parametrize(
    ("values", "options", "error", "message"),
    [
        ([1], {"length": -1}, ValueError, "length"),
        ([1], {"length": 2.0}, TypeError, "length"),
        ([1], {"side": "both"}, ValueError, "side"),
        ([300], {"dtype": "uint8"}, ValueError, "uint8 can't hold"),
        ([0.5], {"dtype": int}, ValueError, "int64 can't hold"),
        ([1e6], {"dtype": "float16"}, ValueError, "float16 can't hold"),
        ([1j], {"dtype": float}, ValueError, "float64 can't hold"),
        (["1"], {"dtype": float}, ValueError, "float64 can't hold"),
        ([1], {"dtype": "uint8", "fill": -1}, ValueError, "fill"),
    ],
)
def test_wrong_arguments(values, options, error, message):
    with pytest.raises(error, match=message):
        sio.Ragged(values, [0, 1]).to_padded(**options)
