"""Views from a list of indices, and from a mask."""

import pickle

import numpy as np
import pytest

import snapshot_io as sio
from tests.support.elements import ids
from tests.support.optional import need


@pytest.fixture(scope="module")
def snap(tmp_path_factory):
    return sio.write(tmp_path_factory.mktemp("indices") / "s", ({"id": i} for i in range(1000)), block_bytes=512)


@pytest.mark.parametrize(
    "indices",
    [[], [5], [7, 7, -1, 0], range(9, 2, -3), range(-2, 2), range(0), np.uint8([255, 3]), np.array([4, 2], object)],
)
def test_indices_give_a_view(snap, indices):
    view = snap[indices]
    assert (ids(view), view.spec) == ([int(index) % 1000 for index in indices], snap.spec)


@pytest.mark.parametrize("share", [0, 0.003, 0.5, 1])
@pytest.mark.parametrize("length", [0, 255, 256, 1000])
@pytest.mark.parametrize("form", [np.asarray, np.ndarray.tolist, lambda mask: mask.astype(object)])
def test_a_mask_gives_a_view(snap, share, length, form):
    mask = np.random.default_rng(0).random(length) < share
    view, expected = snap[:length][form(mask)], np.flatnonzero(mask).tolist()
    assert view.to_numpy()["id"].tolist() == expected
    assert [view[i]["id"] for i in range(0, len(view), 37)] == expected[::37]


def test_a_later_change_to_the_array_changes_no_view(snap):
    indices, mask = np.uint32([1, 2]), np.arange(1000) < 2
    views = snap[indices], snap[mask]
    indices[:], mask[:] = 0, True
    assert list(map(ids, views)) == [[1, 2], [0, 1]]


def test_a_mask_takes_less_than_a_byte_for_each_element(path):
    snap = sio.write(path, [0])
    many = sio.mix([snap], [1], length=10**6)
    assert len(pickle.dumps(many[np.ones(10**6, bool)])) < 200_000


@pytest.mark.slow
def test_the_arrays_of_other_libraries(snap):
    pandas = need("pandas")
    assert ids(snap[pandas.Series([3, 1], index=[9, 8])]) == [3, 1]
    assert ids(snap[:3][pandas.Series([True, False, True], dtype="boolean")]) == [0, 2]
    with pytest.raises(TypeError, match="only True and False"):
        snap[:3][pandas.Series([True, None, True], dtype="boolean")]


def test_an_array_with_no_axis_is_an_index(snap):
    assert snap[np.array(3)] == snap[np.int8(3)] == {"id": 3}


@pytest.mark.parametrize(
    ("index", "error", "message"),
    [
        ([0, 1000], IndexError, "index 1000 is out of range"),
        ([-1001], IndexError, "out of range"),
        (range(1001), IndexError, "out of range"),
        ([2**70], IndexError, "out of range"),
        ([0.0], TypeError, "integers"),
        ([[0, 1]], TypeError, "flat"),
        (["id"], TypeError, "integers"),
        ([True, 5], TypeError, "only True and False"),
        ((0, 1), TypeError, "go in a list"),
        ({0, 1}, TypeError, "go in a list"),
        ([True, False], IndexError, "each of the 1000 elements"),
        (np.ones((1000, 1), bool), ValueError, r"its shape is \(1000, 1\)"),
        (np.ma.array([1, 2], mask=[0, 1]), TypeError, "gaps"),
    ],
)
def test_wrong_indices(snap, index, error, message):
    with pytest.raises(error, match=message):
        snap[index]


def assert_is_no_index(snap, flag):
    calls = [lambda: snap[flag], lambda: snap[flag:], lambda: snap[[flag, 5]], lambda: snap.take([flag])]
    calls += [lambda: snap.take([5, flag]), lambda: snap.__getitems__(iter([flag, 5]))]
    for call in calls:
        with pytest.raises(TypeError, match=r"bool|True and False"):
            call()


@pytest.mark.parametrize("flag", [False, True, np.True_, np.array(True)])
def test_a_bool_is_no_index(snap, path, flag):
    assert_is_no_index(snap, flag)
    with pytest.raises(TypeError):
        sio.write(path, [(1, 2)]).select(flag)


@pytest.mark.slow
def test_a_tensor_of_bools_is_a_mask_whatever_its_length(snap):
    torch = need("torch")
    assert_is_no_index(snap, torch.tensor(True))
    assert ids(snap[:1][torch.tensor([True])]) == ids(snap[:2][list(torch.tensor([True, False]))]) == [0]
    assert ids(snap[:1][torch.tensor([False])]) == []


def test_a_comparison_of_a_field_with_gaps_is_a_mask(path):
    snap = sio.write(path, ({"id": i, "lang": lang} for i, lang in enumerate(["de", "en", None, "en"])))
    langs = snap.to_numpy()["lang"]
    assert (ids(snap[langs == "en"]), ids(snap[langs != "en"])) == ([1, 3], [0, 2])
