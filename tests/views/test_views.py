"""Views, compared with the same operations on a list."""

import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import snapshot_io as sio
from tests.support.elements import assert_same, ids, records, row_of
from tests.support.native import write_native
from tests.support.strategies import Pair

COUNT = 157
BOUND = st.none() | st.integers(-COUNT - 5, COUNT + 5)
OPERATION = st.one_of(
    st.builds(slice, BOUND, BOUND, st.sampled_from([None, None, 1, -1, 2, -3, 40])),
    st.builds(slice, st.integers(0, 40), st.none()),
    st.fixed_dictionaries(
        {"seed": st.integers(-2, 5), "uniform": st.booleans(), "window_bytes": st.sampled_from([1, 2000, 10**6])}
    ),
    st.tuples(st.integers(0, 4), st.integers(1, 5)),
)


@pytest.fixture(scope="module", params=["columnar", "tensorflow", "native", "native gzip"])
def snap(request, tmp_path_factory):
    path = tmp_path_factory.mktemp("views") / "s"
    if request.param == "columnar":
        return sio.write(path, records(COUNT), block_bytes=300, shard_bytes=3000)
    if request.param == "tensorflow":
        return sio.write(path, records(COUNT), format="tensorflow", block_bytes=900, num_shards=3, compression="snappy")
    return sio.open(
        write_native(path, records(COUNT), num_shards=7, compression="gzip" if "gzip" in request.param else None)
    )


@given(st.lists(OPERATION, max_size=4), st.integers(1, 60), st.data())
def test_views_compose(snap, operations, size, data):
    view, expected = snap, list(range(COUNT))
    for operation in operations:
        if isinstance(operation, slice):
            view, expected = view[operation], expected[operation]
        elif isinstance(operation, dict):
            view = view.shuffle(**operation)
            assert sorted(ids(view)) == sorted(expected)
            expected = ids(view)
        else:
            index, count = operation
            parts = [ids(view.shard(i, count)) for i in range(count)]
            assert sorted(i for part in parts for i in part) == sorted(expected)
            assert max(map(len, parts)) - min(map(len, parts)) <= 1
            view, expected = view.shard(index % count, count), parts[index % count]
    assert len(view) == len(expected)
    assert_same(view, [records(1, i)[0] for i in expected])
    assert ids(pickle.loads(pickle.dumps(view))) == expected
    cuts = range(0, len(expected), size)
    assert [batch["id"].tolist() for batch in view.batches(size)] == [expected[at : at + size] for at in cuts]
    assert len(list(view.batches(size, drop_remainder=True))) == len(expected) // size
    assert view.select("id").to_numpy()["id"].tolist() == expected
    if expected:
        indices = data.draw(st.lists(st.integers(-len(expected), len(expected) - 1), max_size=9))
        wanted = [records(1, expected[i])[0] for i in indices]
        assert_same([view[np.int64(i)] for i in indices], wanted)
        assert_same([row_of(view.take(indices), row) for row in range(len(indices))], wanted)


@pytest.mark.parametrize("length", [0, 2, 7, 10, 157])
@pytest.mark.parametrize("shuffled", [False, True])
def test_shards_of_equal_length(snap, length, shuffled):
    view = snap[:length].shuffle(1) if shuffled else snap[:length]
    dropped, padded = ([ids(view.shard(i, 5, remainder=way)) for i in range(5)] for way in ("drop", "pad"))
    assert {len(part) for part in dropped} == {length // 5}
    assert len({i for part in dropped for i in part}) == length // 5 * 5
    assert {len(part) for part in padded} == {-(-length // 5)}
    assert {i for part in padded for i in part} == set(range(length))


@pytest.mark.parametrize(
    ("call", "error"),
    [
        (lambda s: s[COUNT], IndexError),
        (lambda s: s[-COUNT - 1], IndexError),
        (lambda s: s.take([0, COUNT]), IndexError),
        (lambda s: s.take([2**70]), IndexError),
        (lambda s: s["id"], TypeError),
        (lambda s: s[1.0], TypeError),
        (lambda s: s.take([True, False]), TypeError),
        (lambda s: s.take(3), TypeError),
        (lambda s: s.batches(0), ValueError),
        (lambda s: s.shard(2, 2), ValueError),
        (lambda s: s.shuffle(None), TypeError),
        (lambda s: s.select("nope"), ValueError),
        (lambda s: s.select(["id"]), TypeError),
    ],
)
def test_wrong_arguments(snap, call, error):
    with pytest.raises(error):
        call(snap)


def test_select_nested_fields_and_positions(path, format):
    snap = sio.write(path, [{"a": {"x": 1, "y": 2}, "t": (3, Pair(4, 5)), "n": None}], format=format)
    assert snap.select(("a", "y"), "n")[0] == {"a": {"y": 2}, "n": None}
    assert snap.select("t").select(("t", 1, "first"), ("t", 0))[0] == {"t": ((5,), 3)}
    assert snap.select("a").spec == {"a": {"x": sio.TensorSpec((), int), "y": sio.TensorSpec((), int)}}
