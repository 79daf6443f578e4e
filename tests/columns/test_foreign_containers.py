"""The sparse and ragged values of scipy, torch and TensorFlow are stored as Sparse and Ragged."""

import numpy as np
import pytest

import snapshot_io as sio
from tests.support.elements import exact
from tests.support.optional import need

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning")]

DENSE = np.array([[0, 2], [0, 0], [3, 4]], np.float32)
SPARSE = sio.Sparse([[0, 1], [2, 0], [2, 1]], np.array([2, 3, 4], np.float32), [3, 2])
RAGGED = sio.Ragged(np.array([1, 2, 3], np.int32), [0, 1, 1, 3])
REPEATED = np.array([1, 2, 3, 3], np.float32), ([2, 0, 2, 2], [1, 1, 0, 1])


def nested(torch, layout):
    return torch.nested.nested_tensor([torch.tensor(row) for row in RAGGED], layout=layout)


@pytest.mark.parametrize(
    ("library", "make", "expected"),
    [
        ("scipy.sparse", lambda sparse: sparse.csr_matrix(DENSE), SPARSE),
        ("scipy.sparse", lambda sparse: sparse.csc_array(DENSE), SPARSE),
        ("scipy.sparse", lambda sparse: sparse.dok_array(DENSE), SPARSE),
        ("scipy.sparse", lambda sparse: sparse.coo_array(REPEATED), SPARSE),
        ("torch", lambda torch: torch.tensor(DENSE, requires_grad=True).to_sparse(), SPARSE),
        ("torch", lambda torch: torch.tensor(DENSE).to_sparse_csr(), SPARSE),
        ("torch", lambda torch: torch.sparse_coo_tensor(REPEATED[1], REPEATED[0]), SPARSE),
        ("torch", lambda torch: nested(torch, torch.jagged), RAGGED),
        ("torch", lambda torch: nested(torch, torch.strided), RAGGED),
        ("tensorflow", lambda tf: tf.sparse.from_dense(DENSE), SPARSE),
        ("tensorflow", lambda tf: tf.ragged.constant(RAGGED.to_list()), RAGGED),
    ],
)
def test_as_an_element_and_as_a_batch(path, library, make, expected):
    value = make(need(library))
    assert [exact(element) for element in sio.write(path / "a", [value, expected, value])] == [exact(expected)] * 3
    missing, (item,) = sio.write(path / "b", [None, [{"v": value}]])
    assert (missing, exact(item)) == (None, {"v": exact(expected)})
    assert list(map(exact, sio.write(path / "c", [[value, value]])[0])) == [exact(expected)] * 2
    with sio.Writer(path / "d") as writer:
        writer.write_batch({"v": value})
    rows = [element["v"] for element in sio.open(path / "d")]
    if expected is SPARSE:
        assert exact(np.stack([row.to_dense() for row in rows])) == exact(DENSE)
    else:
        assert list(map(exact, rows)) == list(map(exact, RAGGED))
    with pytest.raises(sio.SpecError, match=type(expected).__name__):
        sio.write(path / "e", [value], spec=sio.TensorSpec(None, "float32"))


def test_a_hybrid_tensor(path):
    value = need("torch").tensor(DENSE).to_sparse(1)
    assert exact(sio.write(path, [value])[0].to_dense()) == exact(DENSE)


def test_several_ragged_levels_of_strings(path):
    rows = [[[b"a\0"], []], [[b"b", b"c"]]]
    assert sio.write(path, [need("tensorflow").ragged.constant(rows)])[0].to_list() == rows


def test_a_nested_tensor_that_is_ragged_in_a_later_axis(path):
    torch = need("torch")
    with pytest.raises(sio.SpecError, match="unbind"):
        sio.write(path, [torch.nested.nested_tensor([torch.ones(1, 2), torch.ones(1, 3)])])
