import math

import ml_dtypes
import numpy as np
import pytest

import snapshot_io as sio
from tests.support.optional import need

torch = need("torch")
TensorVarLen = need("snapshot_io.torch").TensorVarLen

INTEGERS = ["bool", "uint8", "int8", "uint16", "int16", "uint32", "int32", "uint64", "int64"]
FLOATS = ["float16", "bfloat16", "float32", "float64", "float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz"]
FILLS = [0, 1, True, -1, -100, 2, 255, 256, 2**31, 2**63, 2**64 - 1, 2**70, 0.5, 3.0, 1e30, math.inf, math.nan, 1j]


def batch_of(dtype):
    return TensorVarLen(torch.ones(3).to(getattr(torch, dtype)), np.array([[1], [2]]), np.array([0, 1, 3]))


def padding(dtype, fill):
    padded = batch_of(dtype).to_padded(fill)
    (first, filled), second = padded.tolist()
    assert (padded.dtype, first, second) == (getattr(torch, dtype), 1, [1, 1])
    return filled


@pytest.mark.parametrize("dtype", INTEGERS)
def test_integers_are_padded_exactly_or_not_at_all(dtype):
    low, high = (0, 1) if dtype == "bool" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    for fill in [*FILLS, low, high, low - 1, high + 1]:
        if not isinstance(fill, complex) and low <= fill <= high and fill == int(fill):
            assert padding(dtype, fill) == fill
        else:
            with pytest.raises(ValueError, match=rf"fill: torch.{dtype} can't hold .* dtype=torch.int64\)"):
                padding(dtype, fill)


@pytest.mark.parametrize("dtype", FLOATS)
def test_a_float_may_round_but_not_leave_its_range(dtype):
    limits = torch.finfo(getattr(torch, dtype))
    assert padding(dtype, 0.1) == pytest.approx(0.1, rel=limits.eps)
    assert padding(dtype, limits.min) == limits.min
    assert math.isnan(padding(dtype, math.nan))
    has_infinity = "fn" not in dtype
    if has_infinity:
        assert padding(dtype, -math.inf) == -math.inf
    for fill in [1j, 2 * int(limits.max), *([] if has_infinity else [-math.inf])]:
        with pytest.raises(ValueError, match="can't hold"):
            padding(dtype, fill)


def test_fills_of_other_types():
    fills = [None, np.int64(7), torch.tensor(7), np.array(7), ml_dtypes.bfloat16(7)]
    assert [padding("uint16", fill) for fill in fills] == [0, 7, 7, 7, 7]
    assert padding("complex64", 0.5 + 1j) == 0.5 + 1j
    for fill in (np.int64(-100), torch.tensor(-100), "7"):
        with pytest.raises(ValueError, match="fill: "):
            padding("uint16", fill)


def test_the_advice_for_unsigned_tokens_works(path):
    snap = sio.write(path, [np.array([65535], np.uint16), np.array([1, 2], np.uint16)])
    (tokens,) = need("snapshot_io.torch").SnapshotDataset(snap, 2)
    assert tokens.to(torch.int64).to_padded(-100).tolist() == [[65535, -100], [1, 2]]
