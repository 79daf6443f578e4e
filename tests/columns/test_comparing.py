"""A batch is compared element by element, or not at all."""

import operator

import numpy as np
import pytest

import snapshot_io as sio

COMPARISONS = [operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge]
each_comparison = pytest.mark.parametrize("compare", COMPARISONS)


def in_python(compare, a, b):
    return compare(a, b) if None not in (a, b) or compare in (operator.eq, operator.ne) else False


@each_comparison
@pytest.mark.parametrize("items", [[0, None, 2, None], ["", None, "a\0", None], [0.0, None, np.nan, None]])
def test_nullable_scalars(tmp_path, compare, items):
    batch = sio.write(tmp_path / "a", items).to_numpy()
    for item in items:
        assert compare(batch, item).tolist() == [in_python(compare, own, item) for own in items]
        assert compare(item, batch).tolist() == [in_python(compare, item, own) for own in items]
    others = [None, items[0], items[2], None]
    expected = [in_python(compare, *pair) for pair in zip(items, others, strict=True)]
    assert compare(batch, others).tolist() == expected
    assert compare(batch, sio.write(tmp_path / "b", others).to_numpy()).tolist() == expected
    with pytest.raises(ValueError, match="A batch of 4"):
        compare(batch, others[:2])


def test_the_result_selects_elements(path):
    snap = sio.write(path, [{"lang": "de"}, {"lang": "en"}, {}, {"lang": None}, {"lang": "en"}])
    assert list(snap[snap.to_numpy()["lang"] == "en"]) == [{"lang": "en"}] * 2
    assert (snap.to_numpy()["lang"] == 1).tolist() == [False] * 5


@pytest.mark.parametrize(
    "elements",
    [
        [[1], [1, 2]],
        [[1], None],
        [{"a": 1}, None],
        [[{"a": 1}], []],
        [sio.Ragged([1], [0, 1])],
        [sio.Sparse([[0]], [1], [2])],
    ],
)
def test_other_batches_refuse(path, elements):
    batch = sio.write(path, elements).to_numpy()
    for compare in COMPARISONS:
        for pair in [(batch, 1), ("a", batch), (batch, None), (batch, [1, 1])]:
            with pytest.raises(TypeError, match="element by element"):
                compare(*pair)
    with pytest.raises(TypeError, match="truth value"):
        bool(batch)


@pytest.mark.parametrize("elements", [[[1], [1, 2]], [1, None], [[{"a": 1}], []], [sio.Sparse([[0]], [1], [2])]])
@pytest.mark.parametrize("index", [False, np.False_])
def test_a_bool_is_no_index(path, elements, index):
    with pytest.raises(TypeError, match="not the bool"):
        sio.write(path, elements).to_numpy()[index]


def test_ragged_values_are_equal_as_a_whole():
    ragged = sio.Ragged([1, 2], [0, 2])
    assert ragged == sio.Ragged([1, 2], [0, 2])
    assert ragged != sio.Ragged([1, 2], [0, 1, 2])
    assert ragged != sio.Ragged(sio.Ragged([1, 2], [0, 1, 2]), [0, 2])
