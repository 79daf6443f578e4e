"""to_padded and mask, on every container of tensors."""

import numpy as np
import pytest

import snapshot_io as sio
from tests.support.optional import need
from tests.support.padding import PADDED_CASES, assert_pads

torch = need("torch")


def batch_of(path, elements):
    (batch,) = sio.torch.SnapshotDataset(sio.write(path, elements), batch_size=len(elements))
    return batch


@pytest.mark.parametrize("name", PADDED_CASES)
def test_length_side_and_dtype(path, name):
    elements, rows, fill = PADDED_CASES[name]
    batch = batch_of(path, elements)
    assert_pads(batch, rows, fill, torch.int16)
    assert batch.to("meta").mask(2).device.type == "meta"


def test_a_record_with_gaps_gives_a_record(path):
    batch = batch_of(path, [{"id": 7, "words": ["a", "b"]}, None, {"id": 8, "words": []}])
    got, mask = batch.to_padded(length=1), batch.mask(1)
    assert (got["id"].tolist(), got["words"]) == ([7, 0, 8], [["a"], [""], [""]])
    assert (mask["id"].tolist(), mask["words"].tolist()) == ([True, False, True], [[True], [False], [False]])


@pytest.mark.parametrize(
    ("value", "dtype"),
    [(300, "uint8"), (np.int8(-1), "uint8"), (0.5, "int64"), (1e6, "float16"), (2, "bool"), (1j, "float64")],
)
def test_a_dtype_that_would_change_a_value_is_refused(path, value, dtype):
    with pytest.raises(ValueError, match=f"dtype: torch.{dtype} can't hold"):
        batch_of(path, [[value], [value, value]]).to_padded(dtype=getattr(torch, dtype))
