"""concat and zip."""

import pickle

import numpy as np
import pytest

import snapshot_io as sio
from tests.support.elements import assert_same, flip, ids, noise, records, shard_files
from tests.support.every_kind import EVERY_KIND, HINTS
from tests.support.native import write_native
from tests.support.plain import plain


@pytest.fixture
def write(tmp_path):
    numbers = iter(range(10**6))
    return lambda elements, **options: sio.write(tmp_path / str(next(numbers)), elements, **options)


def assert_holds(view, expected):
    """However it is read."""
    expected = list(expected)
    assert_same(view, expected)
    assert_same([view[i] for i in range(len(view))], expected)
    assert_same(view[::-1], expected[::-1])
    assert_same(view.__getitems__([-1, 0, -1]), [expected[-1], expected[0], expected[-1]])


@pytest.mark.parametrize(
    "parts",
    [
        [[np.int8(1)], [300], [0.5]],
        [[{"a": 1}], [{"b": "x"}], [{"a": None, "b": "y"}]],
        [[np.ones((2, 3))], [np.ones((4, 3))], [np.ones(2)]],
        [[{"v": [1, 2]}], [{"v": [3, None]}], [{"v": []}]],
        [[], [{"a": 1}], []],
        [[np.datetime64("2020-01-01")], [np.datetime64("2020-01-01T12:00:00")]],
    ],
)
def test_concat_joins_specs_as_an_append_does(write, path, parts):
    for part in parts:
        appended = sio.write(path, part, mode="append")
    view = sio.concat(map(write, parts))
    assert view.spec == appended.spec
    assert_holds(view, appended)


@pytest.mark.slow
def test_concat_looks_at_values_where_only_they_tell(write, path):
    small, large = (sio.open(write_native(path / str(n), [np.int64(n)])) for n in (3, 2**60 + 1))
    assert sio.concat([small, write([0.5])]).to_numpy().tolist() == [3, 0.5]
    with pytest.raises(sio.SpecError):
        sio.concat([large, write([0.5])])


def test_every_kind_of_field(write):
    snap = write(EVERY_KIND, hints=HINTS)
    expected, keys = plain(list(snap)), list(snap.spec)
    assert plain(list(sio.concat([snap[2:], snap[:2]]))) == expected[2:] + expected[:2]
    assert plain(list(sio.mix([snap, snap[::-1]], [1, 1]))) == [expected[i] for i in (0, 2, 1, 1, 2, 0)]
    zipped = sio.zip(snap.select(*keys[::2]), snap.select(*keys[1::2]))
    assert zipped.spec == snap.spec
    assert plain(list(zipped)) == plain(list(zipped[::-1]))[::-1] == [plain(zipped[i]) for i in range(3)] == expected


@pytest.mark.slow
def test_concat_in_a_loop_does_not_nest(write):
    one = view = write([7])
    for _ in range(300):
        view = sio.concat([view, one])
    assert (len(view), view[0]) == (301, 7)


@pytest.mark.slow
def test_a_shard_of_a_concat_is_a_slice_of_it(write):
    first = write(noise(300), block_bytes=5000).shuffle(0, window_bytes=20_000)
    view = sio.concat([first, first[:100]])
    assert ids(view.shard(0, 2)) + ids(view.shard(1, 2)) == ids(view)


def test_zip_shows_the_keys_in_the_order_given(write, format):
    view = sio.zip(write([{"z": 1, "b": {"c": 2}}], format=format), write([{"a": 3}]))
    assert list(view[0].items()) == [("z", 1), ("b", {"c": 2}), ("a", 3)]
    assert view.select(("b", "c"), "a")[0] == {"b": {"c": 2}, "a": 3}


def test_zip_of_nothing_but_empty_values(write):
    assert list(sio.zip(write([{"a": None}] * 2), write([{}] * 2))) == [{"a": None}] * 2
    assert len(sio.zip(write([]), write([{"a": 1}])[:0])) == 0


def test_metadata_and_info_are_those_of_all_the_sources(write):
    first, second = write([1], metadata={"a": 1}), write([2, 3], metadata={"a": 2, "b": 3}, format="tensorflow")
    view = sio.concat([first, second, first])
    assert view.metadata == {"a": 1, "b": 3}
    assert (view.info.num_elements, view.info.format) == (3, "columnar, tensorflow")
    assert view.info.stored_bytes == first.info.stored_bytes + second.info.stored_bytes


@pytest.mark.slow
def test_views_can_be_written_converted_and_merged(write, path, format):
    snap = write(records(30))
    views = [sio.concat([snap, snap[[3]]]), sio.zip(snap.select("x"), snap.select("id")), snap.pack("seq", 4)]
    views += [sio.mix([snap, snap[:4]], [1, 2], length=40), snap.split([0.5, 0.5])[0], snap.pack("seq", 6, whole=True)]
    options = {"format": format, "mode": "overwrite"}
    for view in views:
        assert_same(sio.write(path, view, **options), view)
        assert_same(sio.convert(view, path, **options), view)
        assert_same(sio.merge([view, view], path, **options), [*view, *view])


def test_damage_is_reported_with_its_file(write, tmp_path):
    sound, damaged = write(noise(20)), write(noise(20))
    (file,) = shard_files(tmp_path / "1")
    flip(file, 10_000)
    for view in (sio.concat([sound, damaged]), sio.mix([sound, damaged], [1, 1]), damaged.pack("data", 64)):
        with pytest.raises(sio.CorruptSnapshotError, match=file.parent.parent.name):
            list(view)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda write: sio.concat([]), ValueError, "at least one"),
        (lambda write: sio.concat(write([1])), TypeError, "a list of snapshots"),
        (lambda write: sio.concat(["a.snap"]), TypeError, "number 0 is a str"),
        (lambda write: sio.concat([write([{"a": 1}]), write([{"a": "x"}])]), sio.SpecError, "field 'a'"),
        (lambda write: sio.mix([write([1]), write([{"a": 1}])], [1, 1]), sio.SpecError, "another spec"),
        (lambda write: sio.zip(), ValueError, "at least one"),
        (lambda write: sio.zip([write([{"a": 1}])]), TypeError, "of its own"),
        (lambda write: sio.zip(write([{"a": 1}]), write([{"b": 1}] * 2)), ValueError, r"\[1, 2\]"),
        (lambda write: sio.zip(write([{"a": 1}]), write([{"a": 1}])), ValueError, "0 and 1 both have the key 'a'"),
        (lambda write: sio.zip(write([{"a": 1}]), write([(1, 2)])), sio.SpecError, "number 1"),
        (lambda write: sio.zip(write([{"a": 1}, None]), write([{"b": 1}] * 2)), sio.SpecError, "number 0"),
    ],
)
def test_wrong_arguments(write, call, error, message):
    with pytest.raises(error, match=message):
        call(write)


def test_fields_that_clash_come_with_advice_that_a_view_can_follow(write):
    words, numbers = write([{"id": 1, "label": "cat"}]), write([{"id": 2, "label": 0}])
    with pytest.raises(sio.SpecError, match=r"'label'.*select\(\)"):
        sio.mix([words, numbers], [1, 1])
    assert list(sio.concat([words.select("id"), numbers])) == [{"id": 1}, {"id": 2, "label": 0}]


@pytest.mark.parametrize("join", [sio.concat, lambda snaps: sio.mix(snaps, [1, 1])])
def test_given_specs_and_hints_widen_in_a_view(write, join):
    narrow, wide = (sio.TensorSpec((), dtype) for dtype in ("int32", "int64"))
    for option in ("spec", "hints"):
        view = join([write([{"a": 1}], **{option: {"a": narrow}}), write([{"a": 2**40}], **{option: {"a": wide}})])
        assert view.spec == {"a": wide}
        assert_holds(view, [{"a": np.int64(1)}, {"a": np.int64(2**40)}])
    assert list(join([write([{key: 1}], spec={key: narrow}) for key in "ab"])) == [{"a": 1}, {"b": 1}]


@pytest.fixture
def labelled(write):
    return lambda *names: write([{"id": 0, "m": {"label": 0}}], metadata={"label_names": {"m/label": list(names)}})


@pytest.mark.parametrize("join", [sio.concat, lambda snaps: sio.mix(snaps, [1] * len(snaps))])
def test_class_names_that_clash_are_refused_and_a_longer_list_wins(labelled, join):
    pets, more, wild = labelled("cat", "dog"), labelled("cat", "dog", "fox"), labelled("dog", "fox")
    for snaps in ([pets, wild], [join([pets, more]).shuffle(0), wild[:1]], [pets.select("m"), wild]):
        with pytest.raises(sio.SpecError, match=r"m/label 0 means 'cat'.*means 'dog'"):
            join(snaps)
    for snaps in ([pets, more], [more, pets], [wild.select("id"), more], [join([wild, wild]).select("id"), more]):
        assert join(snaps).metadata == more.metadata
    assert join([pets.select("id"), wild.select("id")]).metadata == {}


def test_a_zip_has_the_class_names_of_the_fields_that_it_shows(write, labelled):
    old, new = labelled("cat", "dog"), labelled("dog", "fox")
    assert sio.zip(old.select("id"), new.select("m")).metadata == new.metadata
    with pytest.raises(sio.SpecError, match="means 'cat'"):
        sio.zip(old, write([{"score": 1}], metadata=new.metadata))


@pytest.fixture(scope="module")
def docs_and_scores(tmp_path_factory):
    """Their elements differ in size, so windowed shuffles put them in different orders."""
    folder = tmp_path_factory.mktemp("zip")
    docs = sio.write(folder / "docs", ({"id": i, "text": "x" * 500} for i in range(1500)))
    return docs, sio.write(folder / "scores", ({"score": i} for i in range(1500)))


@pytest.mark.parametrize(
    "arrange",
    [
        lambda snap, seed: snap.shuffle(0),
        lambda snap, seed: snap.shuffle(seed, uniform=True),
        lambda snap, seed: pickle.loads(pickle.dumps(snap.shuffle(0)[5:][np.arange(99)].select(*snap.spec))),
        lambda snap, seed: snap.shuffle(0).shard(1, 2),
        lambda snap, seed: snap.shuffle(0).split([0.5, 0.5])[0],
        lambda snap, seed: snap.shuffle(seed, uniform=True).shuffle(7, uniform=True),
        lambda snap, seed: sio.concat([snap, snap.shuffle(0)]),
        lambda snap, seed: sio.zip(snap.shuffle(0)),
        lambda snap, seed: sio.mix([snap], [1], length=3000),
    ],
)
def test_zip_refuses_different_shuffles_and_takes_equal_ones(docs_and_scores, arrange):
    docs, scores = docs_and_scores
    with pytest.raises(ValueError, match="0 and 1 are shuffled differently"):
        sio.zip(arrange(docs, 0), arrange(scores, 1))
    both = sio.zip(docs, scores)
    rows = sio.zip(arrange(both.select("id"), 0), arrange(both.select("score"), 0)).to_numpy()
    assert np.array_equal(rows["id"], rows["score"])


def test_zip_takes_shuffles_that_match(docs_and_scores, write):
    docs, scores = docs_and_scores
    shuffled = docs.shuffle(0)
    in_that_order = write({"score": element["id"]} for element in shuffled)
    pairs = [(shuffled, in_that_order), (docs, scores), (docs[700:], write(scores[700:]))]
    for pair in [pairs[0], *([snap.shuffle(3, uniform=True) for snap in pair] for pair in pairs)]:
        rows = sio.zip(*pair).to_numpy()
        assert np.array_equal(rows["id"], rows["score"])
